// Class and file names are users' text, so they only ever reach the page through textContent.
const MOST_CLASSES_SHOWN = 30;
const CANVAS_SIZE = 900;
const element = (id) => document.getElementById(id);

let latest = 0; // numbers the uploads, so that a slow answer cannot replace a newer one
let shown; // the picture on the canvas, and its record

async function ask(address, options = {}) {
  const token = element("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(address, { ...options, headers }).catch(() => {
    throw new Error("The server did not answer. Is it still running?");
  });
  const body = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  if (response.status === 401) {
    element("unlock").hidden = false;
    throw new Error("Enter this server’s token first.");
  }
  if (!response.ok) throw new Error(body.path ? `${body.path}: ${body.error}.` : body.error);
  return body;
}

function complain(error) {
  element("problem").textContent = error?.message ?? "";
  element("problem").hidden = !error;
}

async function describeModel() {
  const { names, multilabel, backbone } = await ask("model");
  const count = names.length.toLocaleString("en");
  element("about").textContent = `${multilabel ? "Any number of" : "One of"} ${count} labels, from ${backbone}`;
  const listed = names.slice(0, MOST_CLASSES_SHOWN);
  if (names.length > listed.length) listed.push(`and ${names.length - listed.length} more`);
  const items = listed.map((textContent) => Object.assign(document.createElement("li"), { textContent }));
  element("classes").replaceChildren(...items);
  element("unlock").hidden = true;
  complain(null);
}

async function classify(file) {
  if (!file) return;
  const turn = ++latest;
  const body = new FormData();
  body.append("file", file);
  document.body.classList.add("busy");
  let answer, problem;
  try {
    const record = await ask("explain", { method: "POST", body });
    const picture = Object.assign(new Image(), { src: record.picture });
    await picture.decode();
    answer = { record, picture };
  } catch (error) {
    problem = error;
  }
  if (turn !== latest) return;
  shown = answer;
  document.body.classList.remove("busy");
  complain(problem);
  for (const id of ["invitation", "known"]) element(id).hidden = Boolean(shown);
  for (const id of ["canvas", "heat-switch", "result"]) element(id).hidden = !shown;
  if (shown) {
    showRecord(shown.record);
    draw();
  }
}

function showRecord(record) {
  const chosen = record.labels ?? [record.label];
  const readable = (choice) => choice.name ?? choice.label;
  element("name").textContent = record.path;
  element("answer").textContent = record.labels
    ? (record.names ?? record.labels).join(", ") || "None of the labels"
    : readable(record);
  element("unfamiliar").hidden = !record.unfamiliar;
  element("legend").textContent = `The heatmap is brightest where the evidence for ${readable(record.top[0])} lies.`;
  const bars = record.top.map((choice) => {
    const bar = element("bar").content.firstElementChild.cloneNode(true);
    bar.classList.toggle("chosen", chosen.includes(choice.label));
    bar.querySelector(".label").textContent = readable(choice);
    bar.querySelector(".share").textContent = percent(choice.probability);
    bar.querySelector("i").style.width = `${100 * choice.probability}%`;
    return bar;
  });
  element("top").replaceChildren(...bars);
}

function percent(share) {
  return share > 0.999 ? "> 99.9%" : share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(1)}%`;
}

function draw() {
  const { picture, record } = shown;
  const canvas = element("canvas");
  const scale = CANVAS_SIZE / Math.max(picture.width, picture.height);
  const width = (canvas.width = Math.ceil(picture.width * scale));
  const height = (canvas.height = Math.ceil(picture.height * scale));
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(picture, 0, 0, width, height);
  if (!element("heat").checked) return;
  // In grey, the picture's own colours cannot be taken for heat.
  context.globalCompositeOperation = "saturation";
  context.fillRect(0, 0, width, height);
  context.globalCompositeOperation = "source-over";
  const [left, top, right, bottom] = record.window;
  const layer = heatLayer(record.heatmap);
  context.drawImage(layer, left * width, top * height, (right - left) * width, (bottom - top) * height);
}

// One pixel to a cell, from a dark veil through red to a yellow glow. Enlarging it blends the cells.
function heatLayer(rows) {
  const colour = (heat) => [20 + 470 * heat, 10 + 220 * heat ** 1.6, 50, 255 * (0.42 + 0.2 * heat)];
  const layer = new OffscreenCanvas(rows[0].length, rows.length);
  const pixels = new ImageData(new Uint8ClampedArray(rows.flat().flatMap(colour)), layer.width);
  layer.getContext("2d").putImageData(pixels, 0, 0);
  return layer;
}

async function photograph() {
  // Phones have a better camera app, and browsers share a live camera only with secure pages.
  if (!navigator.mediaDevices || matchMedia("(pointer: coarse)").matches) return element("capture").click();
  try {
    element("video").srcObject = await navigator.mediaDevices.getUserMedia({ video: true });
    element("camera").showModal();
  } catch {
    complain(new Error("No camera is available, or the browser was not allowed to use it."));
  }
}

async function shoot() {
  const video = element("video");
  if (!video.videoWidth) return;
  const still = new OffscreenCanvas(video.videoWidth, video.videoHeight);
  still.getContext("2d").drawImage(video, 0, 0);
  classify(new File([await still.convertToBlob({ type: "image/jpeg", quality: 0.95 })], "photo.jpg"));
}

element("choose").onclick = () => element("file").click();
element("photograph").onclick = photograph;
element("shoot").onclick = shoot;
element("heat").onchange = draw;
element("camera").onclose = () => element("video").srcObject.getTracks().forEach((track) => track.stop());
element("file").onchange = element("capture").onchange = ({ target }) => {
  classify(target.files[0]);
  target.value = ""; // or choosing the same file again would do nothing
};
element("unlock").onsubmit = (event) => {
  event.preventDefault();
  describeModel().catch(() => complain(new Error("The server did not accept that token.")));
};
document.addEventListener("paste", (event) => classify(event.clipboardData.files[0]));
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") classify(event.dataTransfer.files[0]);
  });
}

ask("health")
  .then(({ needs_token }) => (needs_token ? (element("unlock").hidden = false) : describeModel()))
  .catch(complain);
