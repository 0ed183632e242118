// Chart blocks as ECharts options. Text goes in through functions, since ECharts reads a string as a template.

const INK = "#1b2430";
const MUTED = "#5a6473";
const FONT = getComputedStyle(document.body).fontFamily;
const SYMBOLS = { circle: "circle", square: "rect", triangle: "triangle", diamond: "diamond" };
const HATCH = { color: "#fff", dashArrayX: [1, 0], dashArrayY: [1.5, 4], rotation: -Math.PI / 4 };
const GRID_LINE = { lineStyle: { color: "#e8ebef" }, showMaxLine: false, showMinLine: false };
const NARROW = 480;

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const plain = new Intl.NumberFormat("en", { maximumSignificantDigits: 5 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const tick = (value) => (Math.abs(value) < 1e5 ? plain.format(value) : compact.format(value).replace("K", "k"));

// `options(width)` gives the chart's options and its height.
function mountChart(block, card, explorer, keys, options) {
  const canvas = element("div", { class: "chart", role: "img", "aria-label": `${block.title}. ${block.caption}` });
  card.append(legend(keys), canvas);
  let chart, width;
  function draw() {
    width = canvas.clientWidth;
    const { height, ...own } = options(width);
    canvas.style.height = `${height}px`;
    chart ??= echarts.init(canvas, null, { renderer: "svg" }).on("click", ({ data }) => {
      if (block.linked && Number.isInteger(data?.layout)) explorer.choose(data.layout);
    });
    chart.resize({ width, height });
    const tooltip = { confine: true, formatter: ({ data }) => (data?.tip ? tip(data.tip) : "") };
    chart.setOption({ animation: false, textStyle: { fontFamily: FONT }, tooltip, ...own }, { notMerge: true });
  }
  const observer = new ResizeObserver(() => {
    if (canvas.isConnected) return canvas.clientWidth !== width && requestAnimationFrame(() => canvas.isConnected && draw());
    observer.disconnect();
    chart.dispose();
  });
  draw();
  observer.observe(canvas);
  if (block.linked) explorer.watch(draw);
}

function rowAxis(labels, width, extra = {}) {
  const [fontSize, letters] = width < NARROW ? [10.5, 22] : [12, 44];
  const axisLabel = { color: INK, fontSize, lineHeight: 12, interval: 0, formatter: (_, at) => twoLines(labels[at], letters) };
  const bare = { axisTick: { show: false }, axisLine: { show: false } };
  return { type: "category", data: [...labels.keys()], inverse: true, ...bare, axisLabel, ...extra };
}

function twoLines(text, letters) {
  if (text.length <= letters) return text;
  const space = text.lastIndexOf(" ", letters);
  const cut = space > letters / 2 ? space : letters;
  const rest = text.slice(cut).trim();
  return `${text.slice(0, cut)}\n${rest.length > letters ? `${rest.slice(0, letters - 1)}…` : rest}`;
}

function valueAxis(name, extra = {}, labels = {}) {
  const axisLabel = { color: MUTED, hideOverlap: true, formatter: tick, ...labels };
  const title = { name, nameLocation: "middle", nameGap: 26, nameTextStyle: { color: MUTED } };
  return { type: "value", ...title, axisLabel, axisTick: { show: false }, axisLine: { show: false }, splitLine: GRID_LINE, ...extra };
}

const GRID = { left: 2, right: 8, top: 10, bottom: 4, outerBoundsMode: "same", outerBoundsContain: "all" };

function drawBars(block, card, explorer) {
  const keys = block.fills.map((fill) => ({ ...fill, shape: fill.hatched ? "hatched" : null }));
  keys.push({ name: block.limit_name, color: INK, shape: "solid" });
  mountChart(block, card, explorer, keys, (width) => {
    const rows = block.linked ? explorer.sample() : [...block.labels.keys()];
    const chosen = block.linked ? explorer.chosen : null;
    const pitch = (block.stacked ? 25 : 13 * block.fills.length + 10) + (width < NARROW ? 5 : 0) + (rows.length < 4 ? 14 : 0);
    const labels = rows.map((row) => (row === chosen ? "▸ " : "") + block.labels[row]);
    const totals = rows.map((row) => block.totals[row] ?? "");
    const negative = block.fills.some(({ values }) => rows.some((row) => values[row] < 0));
    const range = {
      min: ({ min }) => (negative ? min : 0),
      max: ({ max }) => (block.cut_at && max > block.cut_at ? block.cut_at : null),
      splitNumber: width < NARROW ? 3 : 5,
    };
    return {
      height: rows.length * pitch + 58,
      grid: GRID,
      xAxis: valueAxis(`${block.quantity} (${block.unit})`, range, { showMinLabel: !negative, showMaxLabel: false }),
      yAxis: [rowAxis(labels, width), rowAxis(totals, width, { position: "right" })],
      series: [...block.fills.map((fill) => barSeries(block, fill, rows)), limitSeries(block, rows, pitch)],
    };
  });
}

function barSeries(block, fill, rows) {
  const lines = (row) => block.fills.filter(({ values }) => values[row]).map(({ name, values }) => `${name}: ${short.format(values[row])} ${block.unit}`);
  return {
    type: "bar",
    stack: block.stacked ? "all" : null,
    barCategoryGap: "28%",
    barGap: "8%",
    cursor: block.linked ? "pointer" : "default",
    itemStyle: { color: fill.color, decal: fill.hatched ? HATCH : null },
    data: rows.map((row) => ({ value: fill.values[row], layout: row, tip: [block.labels[row], ...lines(row)].join("\n") })),
  };
}

function limitSeries(block, rows, pitch) {
  const data = block.limits.length ? rows.map((row, at) => [block.limits[row], at]) : [];
  return { type: "scatter", symbol: "rect", symbolSize: [2, pitch + 3], itemStyle: { color: INK, opacity: 1 }, silent: true, z: 5, data };
}

function drawCurves(block, card, explorer) {
  const keys = block.series.map((series) => ({ ...series, shape: series.marker ?? series.line }));
  for (const point of block.series.flatMap(({ points }) => points)) point.at = [place(block.x, point.x), place(block.y, point.y)];
  mountChart(block, card, explorer, keys, (width) => ({
    height: width < NARROW || block.wide ? 300 : 358,
    grid: { ...GRID, right: 14 },
    xAxis: curveAxis(block.x, 26),
    yAxis: curveAxis(block.y, 40),
    series: block.series.flatMap((series) => [lineSeries(series, width), markerSeries(series, block.linked && explorer)]),
  }));
}

// ECharts rules a log axis only at powers of its base, so these are linear axes of the logarithm.
const place = (axis, value) => (axis.log ? Math.log10(value) : value);

function curveAxis(axis, nameGap) {
  const range = { min: place(axis, axis.low), max: place(axis, axis.high), nameGap };
  if (!axis.log) return valueAxis(axis.label, range, { showMinLabel: !axis.low, showMaxLabel: false });
  const customValues = axis.ticks.map(Math.log10);
  const labels = { customValues, formatter: (value) => tick(10 ** value), showMinLabel: true, showMaxLabel: true };
  return valueAxis(axis.label, { ...range, axisTick: { show: false, customValues }, splitLine: { lineStyle: GRID_LINE.lineStyle } }, labels);
}

function lineSeries(series, width) {
  const label = (text) => ({ show: Boolean(text), formatter: () => text, color: INK, fontSize: width < NARROW ? 10 : 12, position: "top", distance: 4 });
  return {
    type: "line",
    silent: true,
    symbolSize: 0.01,
    lineStyle: { color: series.color, type: series.line, width: series.weight * (!series.line ? 0 : series.line === "dashed" ? 1.3 : 2) },
    labelLayout: { hideOverlap: true },
    data: series.points.map((point) => ({ value: point.at, label: { ...label(point.tag), distance: series.marker ? 9 : 4 } })),
  };
}

function markerSeries(series, explorer) {
  const visible = explorer && new Set(explorer.shown);
  const points = series.marker ? series.points.filter(({ layout }) => !explorer || visible.has(layout)) : [];
  const isChosen = (point) => Boolean(explorer) && point.layout === explorer.chosen;
  const dot = (point) => ({
    value: point.at,
    tip: point.tip,
    layout: point.layout,
    symbolSize: isChosen(point) ? 15 : points.length > 100 ? 6 : series.points.length > 1 ? 8 : 13 * Math.sqrt(series.weight),
    itemStyle: {
      color: point.hollow ? "#fff" : series.color,
      borderColor: isChosen(point) ? INK : series.color,
      borderWidth: isChosen(point) ? 2 : point.hollow ? 1.3 : 0.6,
      opacity: isChosen(point) || points.length < 30 ? 1 : 0.65,
    },
  });
  const data = points.sort((a, b) => isChosen(a) - isChosen(b)).map(dot);
  return { type: "scatter", symbol: SYMBOLS[series.marker], cursor: explorer ? "pointer" : "default", z: 4, data };
}

function drawTiles(block, card, explorer) {
  const keys = block.legend.map((fill) => ({ ...fill, shape: fill.color === "none" ? "none" : null }));
  keys.push({ name: block.boundary_name, color: INK, shape: "solid" });
  const tiles = block.tiles.flatMap((row, y) => row.flatMap((tile, x) => (tile ? [{ ...tile, value: [x, y] }] : [])));
  const steps = block.boundary.flatMap((x, y) => [[x, y], [x, y + 1]]);
  const overlay = { xAxisIndex: 1, yAxisIndex: 1, silent: true, z: 3 };
  const hidden = (max, inverse) => ({ type: "value", min: 0, max, inverse, show: false });
  mountChart(block, card, explorer, keys, (width) => {
    const fontSize = width < NARROW ? 10 : 12;
    const columnLabels = { interval: 0, hideOverlap: false, fontSize, formatter: (_, at) => block.columns[at] };
    const columns = { type: "category", data: [...block.columns.keys()], splitLine: { show: false } };
    return {
      height: Math.max(block.rows.length * (width < NARROW ? 30 : 25), Math.min(block.rows.length * 44, 300)) + 58,
      grid: GRID,
      xAxis: [valueAxis(block.label, columns, columnLabels), hidden(block.columns.length, false)],
      yAxis: [rowAxis(block.rows, width), hidden(block.rows.length, true)],
      series: [
        { type: "custom", cursor: "default", data: tiles, renderItem: ({ dataIndex }, api) => tileShape(tiles[dataIndex], api) },
        { type: "scatter", ...overlay, symbolSize: 0.01, itemStyle: { opacity: 1 }, data: tiles.map((tile) => tileText(tile, fontSize)) },
        { type: "line", ...overlay, data: steps, symbol: "none", clip: false, lineStyle: { color: INK, width: 2.5 } },
      ],
    };
  });
}

function tileShape(tile, api) {
  const [[x, y], [width, height]] = [api.coord(tile.value), api.size([1, 1])];
  const shape = { x: x - width / 2 + 1, y: y - height / 2 + 1, width: width - 2, height: height - 2, r: 3 };
  return { type: "rect", shape, style: { fill: tile.color } };
}

function tileText({ value: [x, y], text, shift }, fontSize) {
  return { value: [x + 0.5 + shift, y + 0.5], label: { show: true, formatter: () => text, color: INK, fontSize } };
}
