// Lays the view out, and keeps its linked blocks in step with the layouts that the reader filters and chooses.

const view = JSON.parse(document.getElementById("view").textContent);
const DRAW = { Bars: drawBars, Curves: drawCurves, Tiles: drawTiles, Table: drawTable, Notes: drawNotes, Text: drawText, Fields: drawFields, Mesh: drawMesh };

class Explorer {
  shown = [];
  #watchers = [];

  // `names` are those of the layouts that can be chosen. Rows past them have nothing to show.
  constructor(names) {
    this.names = names;
    this.chosen = names.includes(address.get("layout")) ? names.indexOf(address.get("layout")) : view.opens_on;
  }

  watch(callback) {
    this.#watchers.push(callback);
  }

  show(layouts) {
    this.shown = layouts;
    this.#watchers.forEach((callback) => callback());
  }

  choose(layout) {
    if (layout >= this.names.length) return;
    this.chosen = layout;
    address.set({ layout: this.names[layout] });
    this.show(this.shown);
  }

  // The table's first rows, an even sample of the others, and the chosen one wherever it stands.
  sample() {
    const shown = this.shown.filter((layout) => layout < (this.names.length || Infinity));
    const [count, half] = [shown.length, view.bars_shown / 2];
    const spread = new Set(Array.from({ length: half }, (_, at) => half - 1 + Math.floor(((count - half) * (at + 1)) / half)));
    return shown.filter((layout, at) => at < half || spread.has(at) || layout === this.chosen);
  }
}

function drawBlocks(blocks, parent, explorer) {
  const cards = [];
  for (const block of blocks) {
    const heading = [block.title && element("h3", {}, block.title), element("p", { class: "caption" }, block.caption)];
    const card = (block.attached && cards.at(-1)) || element("section", { class: block.wide ? "card wide" : "card" });
    if (block.title || !card.hasChildNodes()) card.append(...heading.filter(Boolean));
    cards.push(card);
  }
  parent.append(...new Set(cards));
  blocks.forEach((block, at) => DRAW[block.kind](block, cards[at], explorer));
}

function drawAnswer() {
  const [verdict, ...reasons] = view.answer;
  document.querySelector("header").append(
    element("p", { class: "command" }, `meshlens ${view.command}`),
    element("h1", {}, view.title),
    element("p", { class: "subtitle" }, view.subtitle),
  );
  const words = element("div", {}, element("h2", {}, breakable(verdict)), element("ul", {}, reasons.map((reason) => element("li", {}, breakable(reason)))));
  document.getElementById("answer").append(words, statList(view.stats) ?? "");
}

async function unpackDetails() {
  const bytes = Uint8Array.from(atob(document.getElementById("details").textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The chosen layout lies below the charts, so a link leads to it while it is out of sight.
function followChoice(explorer, details) {
  const [section, link] = [document.getElementById("detail"), document.getElementById("chosen")];
  let drawn = null;
  function draw() {
    if (drawn === explorer.chosen) return;
    const { name, stats, blocks } = details[explorer.chosen];
    const grid = element("div", { class: "blocks" });
    section.replaceChildren(element("h2", {}, breakable(name)), statList(stats), grid);
    drawBlocks(blocks, grid, explorer);
    link.textContent = `↓ ${name}`;
    link.hidden = drawn === null || section.getBoundingClientRect().top < innerHeight;
    drawn = explorer.chosen;
  }
  // Following the link would replace the choices in the address.
  link.onclick = (event) => (event.preventDefault(), section.scrollIntoView());
  draw();
  explorer.watch(draw);
  new IntersectionObserver(([{ isIntersecting }]) => (link.hidden ||= isIntersecting)).observe(section);
}

async function start() {
  const details = await unpackDetails();
  const explorer = new Explorer(details.map(({ name }) => name.replace(/^#\d+ /, "")));
  drawAnswer();
  if (details.length) followChoice(explorer, details);
  drawBlocks(view.blocks, document.getElementById("blocks"), explorer);
  document.body.dataset.ready = "true";
}

start();
