// Collects the reader's decisions on the audit's cards, and saves them as corrections.csv.

const audit = document.getElementById("audit");
const classes = JSON.parse(audit.dataset.classes); // [label, name] pairs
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
  if (kind === "class") return { action: "relabel", labels: [classes[position][0]] };
  const { choice, labels } = cards[index].querySelectorAll("button")[position].dataset;
  return { action: choice, labels: JSON.parse(labels ?? "[]") };
}

function corrections() {
  const rows = [];
  for (const index of Object.keys(decisions)) {
    const { action, labels } = choiceOf(index);
    for (const [path, current] of JSON.parse(cards[index].dataset.images)) {
      const same = current.length === labels.length && current.every((label) => labels.includes(label));
      if (action === "remove" || (action === "relabel" && !same)) {
        rows.push([path, current.join("|"), labels.join("|"), action]);
      }
    }
  }
  return rows;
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

// The apostrophe keeps a spreadsheet from running a name as a formula. regraft takes it off again.
function cell(text) {
  return `"${text.replace(/^[=+\-@\t\r']/, "'$&").replaceAll('"', '""')}"`;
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

document.getElementById("save").onclick = () => {
  const lines = ["path,label,corrected,action", ...corrections().map((row) => row.map(cell).join(","))];
  // Excel needs the byte-order mark to read UTF-8.
  const file = new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
};
