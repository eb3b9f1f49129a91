// Run an exported model without regraft.
//
// npm install --ignore-scripts
// node onnx_predict.mjs model.onnx photo.jpg ...

import { readFile } from "node:fs/promises";
import protobuf from "protobufjs";
import sharp from "sharp";

process.env.ORT_DISABLE_TELEMETRY ??= "1";
const ort = await import("onnxruntime-node");

// The picture as a person sees it: upright, and with any transparency on white.
async function readImage(path) {
  const picture = sharp(path).autoOrient().flatten({ background: "white" }).toColourspace("srgb");
  const { data, info } = await picture.raw().toBuffer({ resolveWithObject: true });
  return new ort.Tensor("uint8", data, [info.height, info.width, 3]);
}

// ONNX Runtime for JavaScript does not show a file's metadata, so read that one field directly.
function readMetadata(file) {
  const { root } = protobuf.parse('syntax = "proto3"; message Model { map<string, string> metadata = 14; }');
  return root.lookupType("Model").decode(file).metadata;
}

const [model, ...paths] = process.argv.slice(2);
const file = await readFile(model);
const session = await ort.InferenceSession.create(file);
const metadata = readMetadata(file);
const classes = JSON.parse(metadata.classes);
const thresholds = JSON.parse(metadata.thresholds ?? "null");

for (const path of paths) {
  const outputs = await session.run({ image: await readImage(path) });
  const probabilities = outputs.probabilities.data;
  const probability = Math.max(...probabilities);
  const answer = thresholds // a multi-label model
    ? { labels: classes.filter((_, at) => probabilities[at] >= thresholds[at]) }
    : { label: classes[probabilities.indexOf(probability)] };
  console.log(JSON.stringify({ path, ...answer, probability, unfamiliar: Boolean(outputs.unfamiliar.data[0]) }));
}
