// Collects the reader's decisions on the audit's cards, and saves them as corrections.csv.
// Paths and labels arrive already escaped for a spreadsheet.

const audit = document.getElementById("audit");
const classes = JSON.parse(audit.dataset.classes); // [label, name] pairs
const earlier = JSON.parse(audit.dataset.earlier); // rows of the corrections already applied
const cards = [...audit.querySelectorAll("[data-images]")];
// For each card, "button:N" or "class:N". Positions alone are stored: no name from the data outlives the page.
const decisions = remembered();

function remembered() {
  try {
    return JSON.parse(localStorage.getItem(audit.dataset.key)) ?? {};
  } catch {
    return {}; // The browser forbids storage.
  }
}

function decide(index, decision) {
  if (!decision || decisions[index] === decision) delete decisions[index];
  else decisions[index] = decision;
  try {
    localStorage.setItem(audit.dataset.key, JSON.stringify(decisions));
  } catch {
    // Without storage, decisions last until the page closes.
  }
  showCard(index);
  showTally();
}

function choiceOf(index) {
  const [kind, position] = decisions[index].split(":");
  if (kind === "class") return { choice: "relabel", corrected: classes[position][0] };
  const { choice, label } = cards[index].querySelectorAll("button")[position].dataset;
  return { choice, corrected: label ? JSON.parse(label) : "" };
}

function corrections() {
  return Object.keys(decisions).flatMap((index) => {
    const { choice, corrected } = choiceOf(index);
    return JSON.parse(cards[index].dataset.images)
      .filter(([, current]) => choice === "remove" || (choice === "relabel" && current !== corrected))
      .map(([path, current]) => [path, current, corrected, choice]);
  });
}

function sheet() {
  const rows = new Map(earlier.map((row) => [row[0], row]));
  for (const [path, current, ...change] of corrections()) {
    rows.set(path, [path, rows.get(path)?.[1] ?? current, ...change]);
  }
  const lines = [...rows.values()].map((row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(","));
  // Excel needs the byte-order mark to read UTF-8.
  return ["\ufeffpath,label,corrected,action", ...lines, ""].join("\r\n");
}

// A thousand classes on each of hundreds of cards would slow the page, so a menu is filled when first needed.
function fillMenu(menu) {
  if (menu.length > 1) return;
  classes.forEach(([, name], position) => menu.add(new Option(name, `class:${position}`)));
}

function showCard(index) {
  cards[index].querySelectorAll("button").forEach((button, position) => {
    button.ariaPressed = String(decisions[index] === `button:${position}`);
  });
  const menu = cards[index].querySelector("select");
  if (!menu) return;
  const chosen = menu.classList.toggle("chosen", Boolean(decisions[index]?.startsWith("class:")));
  if (chosen) fillMenu(menu);
  menu.value = chosen ? decisions[index] : "";
}

function showTally() {
  const rows = corrections();
  const removed = rows.filter((row) => row[3] === "remove").length;
  document.getElementById("corrections").hidden = !Object.keys(decisions).length;
  document.getElementById("tally").textContent = `${rows.length - removed} to relabel, ${removed} to remove`;
  document.getElementById("save").disabled = !rows.length;
}

cards.forEach((card, index) => {
  card.querySelectorAll("button").forEach((button, position) => {
    button.onclick = () => decide(index, `button:${position}`);
  });
  const menu = card.querySelector("select");
  if (menu) {
    menu.onpointerdown = menu.onfocus = () => fillMenu(menu);
    menu.onchange = () => decide(index, menu.value);
  }
  showCard(index);
});
showTally();

document.getElementById("accept-likely")?.addEventListener("click", () => {
  cards.forEach((card, index) => {
    if (card.querySelector(".badge.caution") && !decisions[index]) decide(index, "button:0");
  });
});

document.getElementById("save").onclick = () => {
  const file = new Blob([sheet()], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
};
