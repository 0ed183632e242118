// Tables that sort and filter. A cell is text, or a number's text and value.

const cellText = (cell) => (Array.isArray(cell) ? cell[0] : (cell ?? ""));
const collator = new Intl.Collator("en", { numeric: true });
const PAGE_OF_ROWS = 8;

function drawTable(block, card, explorer) {
  const rows = block.rows.map((cells, index) => tableRow(block, cells, index));
  const texts = block.rows.map((cells) => cells.map(cellText).join(" ").toLowerCase());
  const [body, count, head] = [element("tbody"), element("output"), element("tr")];
  const table = element("table", { "aria-label": block.title || "Layouts" }, element("thead", {}, head), body);
  const scroll = element("div", { class: block.prose ? "scroll prose" : "scroll" }, table);
  const state = tableState(block);

  function refresh() {
    const passes = parseFilter(state.filter);
    const inMenus = (cells) => block.facets.every((name) => !state[`is ${name}`] || cells[columnOf(block, name)] === state[`is ${name}`]);
    const shown = [...rows.keys()].filter((index) => passes(texts[index], block.facts[index]) && inMenus(block.rows[index]));
    const [column, direction] = [columnOf(block, state.sort.replace(/^-/, "")), state.sort.startsWith("-") ? -1 : 1];
    if (state.sort && column >= 0) shown.sort((a, b) => compare(block.rows[a][column], block.rows[b][column], direction));
    for (const [at, cell] of [...head.children].entries()) {
      if (state.sort && at === column) cell.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      else cell.removeAttribute("aria-sort");
    }
    body.replaceChildren(...shown.map((index) => rows[index]));
    scroll.scrollTop = 0;
    count.value = `${shown.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
    if (block.linked) explorer.show(shown);
  }

  function change(changes) {
    Object.assign(state, changes);
    if (block.linked) address.set(changes);
    refresh();
  }

  head.append(...headings(block, state, change));
  if (block.search_hint) card.append(element("div", { class: "filters" }, filters(block, state, change), count));
  card.append(scroll);
  if (block.linked) linkRows(rows, explorer);
  refresh();
}

const columnOf = (block, name) => block.columns.findIndex((each) => each.name === name);

// The table of the page's layouts starts as the address says.
function tableState(block) {
  const keys = ["filter", "sort", ...block.facets.map((name) => `is ${name}`)];
  return Object.fromEntries(keys.map((key) => [key, (block.linked && address.get(key)) || ""]));
}

function tableRow(block, cells, index) {
  const cell = ({ right, wraps }, column) => {
    const text = cellText(cells[column]);
    const attributes = right ? { class: "number" } : { class: wraps ? "wraps" : null, "data-text": text, title: text.length > 60 ? text : null };
    return element("td", attributes, text);
  };
  return element("tr", { class: block.tones[index] ?? null }, block.columns.map(cell));
}

// The table is one stop for the Tab key. Arrow keys then move through its rows, and choose as they go.
function linkRows(rows, explorer) {
  const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: PAGE_OF_ROWS, PageUp: -PAGE_OF_ROWS, End: Infinity, Home: -Infinity, Enter: 0 };
  rows.forEach((row, index) => {
    row.onclick = () => explorer.choose(index);
    row.onkeydown = (event) => {
      if (!Object.hasOwn(steps, event.key)) return;
      event.preventDefault();
      const { shown } = explorer;
      const next = shown[Math.max(Math.min(shown.indexOf(index) + steps[event.key], shown.length - 1), 0)];
      explorer.choose(next);
      rows[next].focus();
    };
  });
  explorer.watch(() => {
    const stop = explorer.shown.includes(explorer.chosen) ? explorer.chosen : explorer.shown[0];
    rows.forEach((row, index) => {
      row.setAttribute("aria-current", index === explorer.chosen);
      row.tabIndex = index === stop ? 0 : -1;
    });
  });
}

function headings(block, state, change) {
  const grouped = Object.values(block.tones).includes("strong");
  return block.columns.map(({ name, right }) => {
    const attributes = { scope: "col", class: right ? "number" : null };
    const onclick = () => change({ sort: state.sort === name ? `-${name}` : name });
    return grouped || !name ? element("th", attributes, name) : element("th", { ...attributes, onclick }, element("button", {}, name));
  });
}

function filters(block, state, change) {
  const menus = block.facets.map((name) => {
    const [column, key] = [columnOf(block, name), `is ${name}`];
    const values = [...new Set(block.rows.map((cells) => cells[column]).filter(Boolean))].sort(collator.compare);
    const option = (value) => element("option", { value, selected: value === state[key] ? "" : null }, value || `${name}: any`);
    const onchange = ({ target }) => change({ [key]: target.value });
    return values.length > 1 && element("select", { "aria-label": name, onchange }, ["", ...values].map(option));
  });
  const oninput = ({ target }) => change({ filter: target.value });
  return [element("input", { type: "search", placeholder: block.search_hint, value: state.filter, "aria-label": "Search", oninput }), ...menus];
}

// Missing numbers go last in both directions.
function compare(a, b, direction) {
  if (!Array.isArray(a) && !Array.isArray(b)) return direction * collator.compare(cellText(a), cellText(b));
  const [first, second] = [a, b].map((cell) => (Array.isArray(cell) ? cell[1] : null));
  return (first === null) - (second === null) || direction * (first - second);
}
