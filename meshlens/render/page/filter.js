// A table's search box. It takes words, and conditions on any column or setting: mfu>45, step<500ms, remat=full|none.
// Figures are compared as the table shows them, so a row that reads 45.0% does not pass mfu>45.

const CONDITION = /^([^<>=!]*)(<=|>=|!=|<|>|==?)(.*)$/;
const FIGURE = /^[≥~]? ?(?:[\d.]+(?: \S+)?–)?\$?([+-]?\d*\.?\d+(?:e[+-]?\d+)?) ?([a-zµ%×/]*)$/; // of a range, its top
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const MESH_AXES = ["pp", "dp", "fsdp", "cp", "tp", "ep", "etp"];

const metric = (unit) => Object.fromEntries(["", ..."kmgtpe"].map((prefix, power) => [prefix + unit, 1000 ** power]));
const COUNTS = { "": 1, k: 1e3, m: 1e6, b: 1e9, t: 1e12, ki: 2 ** 10, mi: 2 ** 20 };
const TIMES = { ns: 1e-9, µs: 1e-6, us: 1e-6, ms: 1e-3, s: 1, min: 60, minutes: 60, h: 3600, hours: 3600, days: 86400, years: 31557600 };
const UNIT_SYSTEMS = [COUNTS, TIMES, { "%": 1 }, { "×": 1 }, ...["b", "b/s", "flop", "flop/s", "w", "wh"].map(metric)];

const plainText = (text) => String(text).trim().toLowerCase().replace(/(?<=\d),(?=\d{3}(?!\d))/g, "");
const keyOf = (name) => name.toLowerCase().replace(/[\s_-]/g, "");
const isUnit = (word) => UNIT_SYSTEMS.some((units) => Object.hasOwn(units, word));

// Reads "61.2 GB" as { digits: 61.2, unit: "gb" }, and any other text as null.
function figureIn(text) {
  const [, digits, unit] = FIGURE.exec(plainText(text)) ?? [];
  return digits ? { digits: Number(digits), unit } : null;
}

// Returns the system of units that a column's figures share, and their commonest unit. It is null if they share none.
function scaleOf(texts) {
  const tally = new Map();
  for (const figure of texts.map(figureIn)) if (figure) tally.set(figure.unit, (tally.get(figure.unit) ?? 0) + 1);
  const shown = [...tally.keys()].sort((a, b) => tally.get(b) - tally.get(a));
  if (!shown.length) return null;
  const units = UNIT_SYSTEMS.find((system) => shown.every((unit) => Object.hasOwn(system, unit))) ?? (shown.length === 1 && { [shown[0]]: 1 });
  return units ? { units, usual: units === COUNTS ? "" : shown[0], varies: shown.length > 1 } : null;
}

// A figure with no unit takes the column's usual one. Rounding makes 1.1 s equal 1100 ms.
function amount(text, { units, usual }) {
  const figure = figureIn(text);
  return figure ? Number((figure.digits * units[figure.unit || usual]).toPrecision(12)) : NaN;
}

class RowFilter {
  // `rows` has the texts of each row's cells, `headings` those of its group's heading, and `facts` its settings.
  constructor(columns, rows, headings, facts) {
    Object.assign(this, { columns, rows, headings });
    this.texts = rows.map((cells, row) => plainText([...cells, ...headings[row]].join(" ")));
    this.settings = this.texts.map((text, row) => settingsOf(text, facts[row]));
  }

  // Returns `passes`, a test of a row's index, and `remarks` on the terms that were ignored or need explaining.
  parse(typed) {
    const remarks = [];
    const tests = termsOf(typed).map((term) => this.#test(term, remarks)).filter(Boolean);
    return { passes: (row) => tests.every((test) => test(row)), remarks };
  }

  #test(term, remarks) {
    const [, name, sign, wanted] = CONDITION.exec(term) ?? [];
    if (!sign) return (row) => this.#hasWord(term, row);
    const ignore = (why) => void remarks.push(`“${term}” is ignored: ${why}.`);
    const field = this.#field(name);
    if (!field) return ignore(`there is no “${name}” here. Filter on ${this.#names().join(", ")}`);
    if (!wanted || /^[<>=!]/.test(wanted)) return ignore(`give one of = != < <= > >= and a value`);

    const values = [...this.rows.keys()].map(field);
    const scale = scaleOf(values.flat());
    const choices = wanted.split("|");
    const bare = scale?.usual && figureIn(wanted)?.unit === "";
    if (bare && (scale.varies || (scale.usual === "%" && Math.abs(wanted) < 1 && Number(wanted)))) {
      const example = values.flat().find((value) => figureIn(value)?.unit === scale.usual);
      remarks.push(`${wanted} is read as ${wanted}${example.replace(/.*\d/, "")}.`);
    }
    const examples = `${name} has values such as ${[...new Set(values.map(([shown]) => shown?.trim()).filter(Boolean))].slice(0, 5).join("; ")}`;
    if (Object.hasOwn(ORDERS, sign)) {
      const bound = scale ? amount(wanted, scale) : NaN;
      if (Number.isNaN(bound)) return ignore(`${sign} needs figures of one kind on both sides, and ${examples}`);
      return (row) => ORDERS[sign](amount(values[row][0] ?? "", scale), bound);
    }
    const equal = values.map((own) => own.some((value) => choices.some((choice) => isSame(value, choice, scale))));
    if (!equal.includes(true)) remarks.push(`No row has ${name}=${wanted}: ${examples}.`);
    return (row) => equal[row] === (sign !== "!=");
  }

  // The name of an axis finds the layouts that use it. Any other word has to start where one starts, or dp would find fsdp.
  #hasWord(word, row) {
    if (MESH_AXES.includes(word) && this.settings[row].has(word)) return Number(this.settings[row].get(word)[0]) > 1;
    return this.texts[row].split(word).slice(0, -1).some((before) => !/[a-z]$/.test(before));
  }

  // Returns a function from a row to its texts under `name`: the column's, then the settings'. One word of a
  // column's name will do, if it names nothing else.
  #field(name) {
    const key = keyOf(name === "rank" ? "#" : name);
    const isSetting = this.settings.some((settings) => settings.has(key));
    const matching = (test) => [...this.columns.keys()].filter((at) => [this.columns[at].name, this.columns[at].short].some((own) => own && test(own)));
    const exact = matching((own) => keyOf(own) === key);
    const partial = isSetting ? [] : matching((own) => own.toLowerCase().split(/[\s,]+/).includes(name));
    const column = exact[0] ?? (partial.length === 1 ? partial[0] : null);
    if (column === null && !isSetting) return null;
    return (row) => [this.rows[row][column], column === 0 && this.headings[row][0], ...(this.settings[row].get(key) ?? [])].filter(Boolean);
  }

  #names() {
    const columns = this.columns.map(({ name, short }) => (/[\s,]/.test(name) && short ? short : name).toLowerCase().replace(/,.*/, "").replaceAll(" ", "_"));
    const axes = MESH_AXES.filter((axis) => this.settings.some((settings) => settings.has(axis)));
    return [...new Set([...columns.filter(Boolean), ...axes])];
  }
}

// Spaces and commas end a term, except around a sign, within quotes, in a list of numbers and before a unit.
function termsOf(typed) {
  const text = plainText(typed).replaceAll("≥", ">=").replaceAll("≤", "<=").replace(/\s*([<>=!|]+)\s*/g, "$1");
  const joined = text.replace(/(?<=\d),(?=\d)/g, "|").replace(/(?<=[<>=]\S*\d) (\S+)/g, (whole, word) => (isUnit(word) ? word : whole));
  return (joined.match(/(?:"[^"]*"?|[^\s,"])+/g) ?? []).map((term) => term.replaceAll('"', ""));
}

// Text is equal to a whole cell or to one of its words, so fits=yes finds “yes, tight”.
function isSame(value, choice, scale) {
  const text = plainText(value);
  if (scale && figureIn(text)) return amount(text, scale) === amount(choice, scale);
  return keyOf(text) === keyOf(choice) || text.split(/[\s,]+/).includes(choice);
}

// A row's settings are its facts and whatever it shows as key=value. An axis that a written layout leaves out is 1.
function settingsOf(text, facts = {}) {
  const written = [...text.matchAll(/([a-z_]+)=([^\s,]+)/g)].map(([, key, value]) => [key, value]);
  const settings = new Map();
  for (const [name, value] of [...Object.entries(facts), ...written]) settings.set(keyOf(name), [...(settings.get(keyOf(name)) ?? []), String(value)]);
  if (MESH_AXES.some((axis) => settings.has(axis))) for (const axis of MESH_AXES) if (!settings.has(axis)) settings.set(axis, ["1"]);
  return settings;
}
