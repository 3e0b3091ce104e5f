// Makes tensors from a signature, and moves them between JSON and what people type. Numbers stay text on the way, since
// a 64-bit integer may not fit a JavaScript number.

const MOST_WRITTEN_OUT = 64;
const MOST_FILLED = 1 << 24;
const MOST_SHOWN = 100;
const IMAGE = [1, 3, 224, 224];
const SHORT_SEQUENCE = 8;

export const elementCount = (shape) => shape.reduce((product, size) => product * size, 1);

/** Something to try for an axis whose size varies. */
export function guessSize(shape, axis) {
  if (shape.length === IMAGE.length) return IMAGE[axis];
  return axis === 0 ? 1 : SHORT_SEQUENCE;
}

/** The inputs' named dimensions, each with its typical size or else with `guess(shape, axis)`. */
export function namedSizes({ inputs, settings }, guess) {
  const [sizes, typical] = [new Map(), new Map(Object.entries(settings.typical_dims ?? {}))];
  for (const { shape } of inputs) {
    shape?.forEach((size, axis) => {
      if (typeof size === "string" && !sizes.has(size)) sizes.set(size, typical.get(size) ?? guess(shape, axis));
    });
  }
  return sizes;
}

function inRows(values, shape) {
  const width = shape.at(-1) || 1;
  const row = (_, index) => values.slice(index * width, (index + 1) * width).join(", ");
  return Array.from({ length: Math.ceil(values.length / width) }, row).join(",\n");
}

/** Ones, written out if they are few. */
export function sampleValues(datatype, shape) {
  const one = { BOOL: "true", BYTES: '"text"' }[datatype] ?? "1";
  return elementCount(shape) > MOST_WRITTEN_OUT ? one : inRows(Array(elementCount(shape)).fill(one), shape);
}

export function parseShape(text) {
  const sizes = text.split(/[\s,x×[\]()]+/).filter(Boolean);
  return sizes.every((size) => /^\d+$/.test(size)) ? sizes.map(Number) : null;
}

/** An input as JSON. Values may be set apart by commas, spaces or brackets, and a lone one fills the tensor. */
export function inputJson({ name, datatype }, shapeText, valuesText) {
  const shape = parseShape(shapeText);
  if (!shape) throw new Error(`The shape of ${name} must be whole numbers, as in 1, 128.`);
  const values = valuesText.match(/"(?:[^"\\]|\\.)*"|[^\s,[\]]+/g) ?? [];
  const count = elementCount(shape);
  if (count > MOST_FILLED) throw new Error(`${name} would have ${count} values, which is too many for a browser.`);
  const spell = (value) => {
    if (datatype === "BYTES") return /^".*"$/s.test(value) ? value : JSON.stringify(value);
    const number = value
      .replace(/^\+/, "")
      .replace(/^(-?)\./, "$10.")
      .replace(/\.(?!\d)/, ".0");
    if (/^(-?[\d.]+(e[-+]?\d+)?|true|false)$/i.test(number)) return number.toLowerCase();
    if (/^"?(NaN|-?Infinity)"?$/.test(value)) return value;
    throw new Error(`${name} has the value ${value}, which is not ${datatype}.`);
  };
  const data = values.length === 1 ? Array(count).fill(spell(values[0])) : values.map(spell);
  return `${JSON.stringify({ name, datatype, shape }).slice(0, -1)},"data":[${data.join(",")}]}`;
}

export function parseReply(text) {
  const hasLongInteger = /[[,]-?\d{16,}[,\]]/.test(text);
  const keep = (_, value, context) =>
    Math.abs(value) > Number.MAX_SAFE_INTEGER && typeof value === "number" ? (context?.source ?? value) : value;
  return JSON.parse(text, hasLongInteger ? keep : undefined);
}

export function outputText({ datatype, shape, data }) {
  const shown = data.slice(0, MOST_SHOWN).map((value) => (datatype === "BYTES" ? JSON.stringify(value) : value));
  const rest = data.length - shown.length;
  return (inRows(shown, shape) || "no values") + (rest ? `, … and ${rest.toLocaleString("en")} more` : "");
}
