// Plain elements. Text only ever enters the page as text nodes, so nothing that a user named can become markup.

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== null) made.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

// A layout may break after its commas, and still be copied whole.
function breakable(text) {
  return text.split(/(?<=,)(?=[a-z])/).flatMap((part) => [part, element("wbr")]);
}

function statList(stats) {
  const stat = ([label, value, note]) =>
    element("div", {}, element("dt", {}, label), element("dd", { class: "value" }, value), element("dd", { class: "note" }, note));
  return stats.length ? element("dl", { class: "stats" }, stats.map(stat)) : null;
}

function legend(keys) {
  const key = ({ name, color, shape }) => element("li", {}, element("i", { class: shape, style: `--color: ${color}` }), name);
  return element("ul", { class: "legend" }, keys.filter(({ name }) => name).map(key));
}

function tip(text) {
  const [heading, ...lines] = text.split("\n");
  return element("div", { class: "tip" }, element("b", {}, heading), heading && "\n", lines.join("\n"));
}

function drawNotes(block, card) {
  const note = ([heading, text, where]) => element("li", {}, element("b", {}, heading), text, where && element("code", {}, where));
  if (block.notes.length) card.append(element("ul", { class: "notes" }, block.notes.map(note)));
}

function drawText(block, card) {
  const sentence = (line) => element("p", { class: `text ${block.tone}` }, block.bullet, breakable(line));
  card.append(...(block.tone === "code" ? [copyable(block.lines.join("\n"))] : block.lines.map(sentence)));
}

function copyable(text) {
  const code = element("pre", {}, text);
  async function onclick({ target }) {
    getSelection().selectAllChildren(code);
    target.textContent = await navigator.clipboard?.writeText(text).then(() => "Copied", () => null) ?? "Selected";
  }
  return element("div", { class: "copyable" }, code, element("button", { onclick }, "Copy"));
}

function drawFields(block, card) {
  const field = ([label, value]) => (value ? [element("dt", {}, label), element("dd", {}, breakable(value))] : []);
  card.append(element("dl", { class: "fields" }, Object.entries(block.values).flatMap(field)));
}

function drawMesh(block, card) {
  for (const group of block.groups) {
    const nodes = group.nodes.flatMap((node, at) => [at > 0 && element("span", { class: "link" }), meshNode(node, group.across)]);
    card.append(
      element(
        "div",
        { class: group.crosses ? "group crosses" : "group", style: `--color: ${group.color}` },
        element("div", {}, element("b", {}, group.axis), element("p", { class: "verdict" }, group.verdict)),
        element("div", { class: "nodes" }, nodes, element("span", { class: "more" }, group.more)),
      ),
    );
  }
}

function meshNode([name, letters], given) {
  const across = given || (letters.length > 16 ? 16 : Math.min(letters.length, 4));
  const gpus = [...letters].map((letter) => element("i", { class: letter === "-" ? "unused" : letter }));
  return element("div", { class: "node", style: `--across: ${across}` }, name, element("div", {}, gpus));
}
