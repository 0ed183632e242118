// Lays the view out, and keeps its linked blocks in step with the layouts that the reader filters and chooses.

const view = JSON.parse(document.getElementById("view").textContent);
const DRAW = { Bars: drawBars, Curves: drawCurves, Tiles: drawTiles, Table: drawTable, Notes: drawNotes, Text: drawText, Fields: drawFields, Mesh: drawMesh };

class Explorer {
  shown = [];
  #watchers = [];

  // `names` are those of the layouts that can be chosen. Rows past them have nothing to show.
  constructor(names) {
    this.names = names;
    this.named = address.oneOf("layout", names, "layout");
    // No other layout stands in for one that the page lacks, or a reader would copy the wrong launch arguments.
    this.chosen = this.named ? names.indexOf(this.named) : address.get("layout") ? null : view.opens_on;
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
  let drawn;
  function draw() {
    if (drawn === explorer.chosen) return;
    const first = drawn === undefined;
    drawn = explorer.chosen;
    link.hidden = true;
    if (drawn === null) return section.replaceChildren();
    if (!first) document.getElementById("unmet").replaceChildren();
    const { name, stats, blocks } = details[drawn];
    const grid = element("div", { class: "blocks" });
    const origin = first && explorer.named ? linkOrigin(drawn === view.opens_on) : "";
    section.replaceChildren(element("h2", {}, breakable(name)), origin, statList(stats) ?? "", grid);
    drawBlocks(blocks, grid, explorer);
    link.textContent = `↓ ${name}`;
    link.hidden = first || section.getBoundingClientRect().top < innerHeight;
  }
  draw();
  explorer.watch(draw);
}

// A reader who follows a link lands below the page's heading, so this repeats it and leads back.
function linkOrigin(isFirstChoice) {
  const text = `${view.title}. The link names this layout${isFirstChoice ? "" : ", which is not the page's first choice"}. `;
  const top = element("button", { onclick: () => scrollTo(0, 0) }, "↑ To the top");
  return element("p", { class: "origin" }, text, top);
}

// Draws all that depends on the address, from nothing, so that a pasted link leaves no earlier choice behind.
function followAddress(details) {
  const [blocks, section, unmet] = ["blocks", "detail", "unmet"].map((id) => document.getElementById(id));
  address.unmet = [];
  const explorer = new Explorer(details.map(({ name }) => name.replace(/^#\d+ /, "")));
  blocks.replaceChildren();
  if (details.length) followChoice(explorer, details);
  drawBlocks(view.blocks, blocks, explorer);
  if (explorer.chosen === null) address.unmet.push("It may be a link to another page. Choose a row to see a layout of this one.");
  unmet.replaceChildren(...address.unmet.map((sentence) => element("p", {}, sentence)));
  if (explorer.named) section.querySelector(".origin").append(...address.unmet.map((sentence) => element("b", {}, sentence)));
  if (explorer.named) section.scrollIntoView();
  else if (location.hash) scrollTo(0, 0);
}

async function start() {
  const details = await unpackDetails();
  const [section, link] = [document.getElementById("detail"), document.getElementById("chosen")];
  // Following the link would replace the choices in the address.
  link.onclick = (event) => (event.preventDefault(), section.scrollIntoView());
  new IntersectionObserver(([{ isIntersecting }]) => (link.hidden ||= isIntersecting)).observe(section);
  history.scrollRestoration = "manual";
  drawAnswer();
  followAddress(details);
  addEventListener("hashchange", () => followAddress(details));
  document.body.dataset.ready = "true";
}

start();
