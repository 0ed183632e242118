// Tables that sort and filter. A cell is text, or a number's text and value.

const cellText = (cell) => (Array.isArray(cell) ? cell[0] : (cell ?? ""));
const collator = new Intl.Collator("en", { numeric: true });
const PAGE_OF_ROWS = 8;
const SEARCHED_ROWS = 12; // a longer table always gets a search box

function drawTable(block, card, explorer) {
  const texts = block.rows.map((cells) => cells.map(cellText));
  const scales = block.columns.map((_, column) => scaleOf(texts.map((cells) => cells[column] ?? "")));
  const groups = groupsOf(block);
  const members = [...texts.keys()].filter((row) => groups[row] !== row);
  const inherited = groups.map((heading) => block.rows[heading]?.filter((cell) => !Array.isArray(cell)) ?? []);
  const filter = new RowFilter(block.columns, texts, inherited, block.facts);
  const pinned = pinnedColumn(block, scales);
  const rows = texts.map((cells, row) => tableRow(block, cells, row, pinned));

  const [body, head, count, status] = [element("tbody"), element("tr"), element("output"), element("p", { class: "remarks", role: "status" })];
  const table = element("table", { "aria-label": block.title || "Layouts" }, element("thead", {}, head), body);
  const scroll = element("div", { class: block.prose ? "scroll prose" : "scroll" }, table);
  const sortable = block.columns.filter((column, at) => isSortable(block, column, at, scales[at])).map(({ name }) => name);
  const state = tableState(block, sortable);

  function refresh() {
    const { passes, remarks } = filter.parse(state.filter);
    const inMenus = (row) => block.facets.every((name) => !state[`is ${name}`] || texts[row][columnOf(block, name)] === state[`is ${name}`]);
    const shown = members.filter((row) => passes(row) && inMenus(row));
    const [column, direction] = [state.sort ? columnOf(block, state.sort.replace(/^-/, "")) : -1, state.sort.startsWith("-") ? -1 : 1];
    if (column >= 0) shown.sort((a, b) => compare(block.rows[a][column], block.rows[b][column], direction, scales[column]));
    for (const [at, cell] of [...head.children].entries()) {
      if (at === column) cell.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      else cell.removeAttribute("aria-sort");
    }
    // A row keeps its group's heading. With no filter, so do the groups that have no rows.
    const listed = state.filter || column >= 0 || shown.length < members.length ? new Set(shown.flatMap((row) => [groups[row] ?? row, row])) : rows.keys();
    body.replaceChildren(...[...listed].map((row) => rows[row]));
    scroll.scrollTop = 0;
    count.value = `${shown.length.toLocaleString("en")} of ${members.length.toLocaleString("en")} rows`;
    status.textContent = remarks.join(" ") || (shown.length || !members.length ? "" : "No row matches.");
    if (block.linked) explorer.show(shown);
  }

  function change(changes) {
    Object.assign(state, changes);
    address.set(Object.fromEntries(Object.entries(changes).map(([key, value]) => [addressKey(block, key), value])));
    refresh();
  }

  head.append(...headings(block, sortable, pinned, state, change));
  if (block.search_hint || members.length > SEARCHED_ROWS) card.append(element("div", { class: "filters" }, filters(block, state, change), count), status);
  card.append(scroll, overflowCue(scroll, body));
  if (block.linked) linkRows(rows, explorer);
  refresh();
  if (block.linked && explorer.named) scroll.scrollTop = (rows[explorer.chosen]?.offsetTop ?? 0) - scroll.clientHeight / 2;
}

const columnOf = (block, name) => block.columns.findIndex((column) => column.name === name);
const addressKey = (block, key) => (block.linked ? key : `${block.title || block.columns.map(({ name }) => name)} ${key}`);
const menuValues = (block, name) => [...new Set(block.rows.map((cells) => cellText(cells[columnOf(block, name)])).filter(Boolean))];

// For each row, the index of the `strong` row that heads its group, if there is one.
function groupsOf(block) {
  let heading;
  return block.rows.map((_, row) => (heading = block.tones[row] === "strong" ? row : heading));
}

// The column that stays in view when the table is wider than the screen: its main figure, or else its first time.
function pinnedColumn(block, scales) {
  const chosen = block.columns.findIndex(({ pinned }) => pinned);
  return chosen >= 0 ? chosen : scales.findIndex((scale, column) => column > 0 && block.columns[column].right && scale?.units === TIMES);
}

// Sorting would break up groups, and figures of different kinds have no order.
function isSortable(block, { name, right }, column, scale) {
  if (!name || Object.values(block.tones).includes("strong")) return false;
  const cells = block.rows.map((row) => row[column]).filter(Boolean);
  const figures = cells.filter((cell) => figureIn(cellText(cell)));
  return !right || (cells.every((cell) => Array.isArray(cell) || figures.includes(cell)) && Boolean(scale || !figures.length));
}

// A table starts as the address says.
function tableState(block, sortable) {
  const oneOf = (key, allowed, what) => address.oneOf(addressKey(block, key), allowed, what) ?? "";
  return {
    filter: address.get(addressKey(block, "filter")) ?? "",
    sort: oneOf("sort", sortable.flatMap((name) => [name, `-${name}`]), "column to sort by called"),
    ...Object.fromEntries(block.facets.map((name) => [`is ${name}`, oneOf(`is ${name}`, menuValues(block, name), `row whose ${name} is`)])),
  };
}

const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ") || null;

function tableRow(block, texts, index, pinned) {
  const cell = ({ right, wraps }, column) => {
    const text = texts[column] ?? "";
    const words = right ? {} : { "data-text": text, title: text.length > 60 ? text : null };
    return element("td", { class: classes({ number: right, wraps: wraps && !right, pinned: column === pinned }), ...words }, text);
  };
  return element("tr", { class: block.tones[index] ?? null }, block.columns.map(cell));
}

// Says what the table's box hides, below and to the right, and lets the reader open it to its full height.
function overflowCue(scroll, body) {
  const hidden = element("span");
  const button = element("button", { onclick: () => scroll.classList.toggle("whole") });
  const cue = element("p", { class: "overflow", hidden: "" }, hidden, button);
  const observer = new ResizeObserver(() => {
    const [tall, wide, whole] = [scroll.scrollHeight > scroll.clientHeight + 1, scroll.scrollWidth > scroll.clientWidth + 1, scroll.classList.contains("whole")];
    const rows = [...body.children].filter((row) => !row.classList.contains("strong")).length.toLocaleString("en");
    hidden.textContent = [tall && `↓ Scroll for all ${rows} rows.`, wide && "→ Scroll for more columns."].filter(Boolean).join(" ");
    button.textContent = whole ? "Show fewer" : "Show all";
    button.hidden = !tall && !whole;
    cue.hidden = !tall && !wide && !whole;
  });
  for (const box of [scroll, body]) observer.observe(box);
  return cue;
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

function headings(block, sortable, pinned, state, change) {
  return block.columns.map(({ name, right }, column) => {
    const attributes = { scope: "col", class: classes({ number: right, pinned: column === pinned }) };
    const onclick = () => change({ sort: state.sort === name ? `-${name}` : name });
    return sortable.includes(name) ? element("th", { ...attributes, onclick }, element("button", {}, name)) : element("th", attributes, name);
  });
}

function filters(block, state, change) {
  const menus = block.facets.map((name) => {
    const [values, key] = [menuValues(block, name).sort(collator.compare), `is ${name}`];
    const option = (value) => element("option", { value, selected: value === state[key] ? "" : null }, value || `${name}: any`);
    const onchange = ({ target }) => change({ [key]: target.value });
    return values.length > 1 && element("select", { "aria-label": name, onchange }, ["", ...values].map(option));
  });
  const oninput = ({ target }) => change({ filter: target.value });
  const placeholder = block.search_hint || "Filter by words, or as in: column>10";
  return [element("input", { type: "search", placeholder, value: state.filter, "aria-label": "Search", oninput }), ...menus];
}

// Missing numbers go last in both directions.
function compare(a, b, direction, scale) {
  const isFigure = (cell) => Array.isArray(cell) || (scale && figureIn(cellText(cell)));
  if (!isFigure(a) && !isFigure(b)) return direction * collator.compare(cellText(a), cellText(b));
  const [first, second] = [a, b].map((cell) => (Array.isArray(cell) ? cell[1] : isFigure(cell) ? amount(cell, scale) : null));
  return (first === null) - (second === null) || direction * (first - second);
}
