// The search box takes words, and the conditions of --only: tp>1, gpus=4096, remat=full|none, schedule!=gpipe.

const CONDITION = /^([\w-]+)(<=|>=|!=|<|>|==?)(.*)$/;
const SUFFIXES = { "": 1, k: 1e3, m: 1e6, b: 1e9, ki: 2 ** 10, mi: 2 ** 20 };
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

// Returns a test of a row, from its text and its facts.
function parseFilter(text) {
  const terms = text.toLowerCase().replace(/\s*([<>=!|]+)\s*/g, "$1").split(/[\s,]+/).filter(Boolean);
  return (row, facts) => terms.every((term) => holds(term, row, facts ?? settingsIn(row)));
}

function holds(term, row, facts) {
  const [, name, sign, wanted] = CONDITION.exec(term) ?? [];
  if (!name) return typeof facts[term] === "number" ? facts[term] > 1 : startsAWord(term, row);
  const key = name.replaceAll("-", "_");
  if (!wanted) return true; // the reader is still typing
  if (!Object.hasOwn(facts, key)) return false;
  if (sign in ORDERS) return ORDERS[sign](amount(facts[key]), amount(wanted));
  const same = (value) => String(facts[key]).toLowerCase() === value || amount(facts[key]) === amount(value);
  return wanted.split("|").some(same) === (sign !== "!=");
}

// A word has to start where one starts, or dp would find fsdp.
function startsAWord(term, row) {
  return row.split(term).slice(0, -1).some((before) => !/[a-z]$/.test(before));
}

function amount(value) {
  const [, digits, suffix] = /^([\d.]+(?:e\d+)?)(ki|mi|[kmb]?)$/.exec(String(value)) ?? [];
  return Number(digits) * SUFFIXES[suffix];
}

// A table that has no facts may still show settings. An axis that a layout leaves out is 1.
function settingsIn(row) {
  const written = [...row.matchAll(/([a-z_]+)=([^\s,]+)/g)].map(([, key, value]) => [key, amount(value) || value]);
  return { ...(written.length ? { pp: 1, dp: 1, fsdp: 1, cp: 1, tp: 1, ep: 1 } : {}), ...Object.fromEntries(written) };
}
