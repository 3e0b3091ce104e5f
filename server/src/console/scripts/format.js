// Numbers as people read them. A figure that is not known is a dash.

const NONE = "–";
const short = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});

export const number = (value) => (value == null ? NONE : short.format(value));
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const score = (value) => value.toFixed(4);
export const percent = (fraction) => (fraction == null ? NONE : `${number(100 * fraction)}%`);
export const date = (text) => new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const shape = (axes) => (axes ? `[${axes.map((axis) => (axis === -1 ? "?" : axis)).join(", ")}]` : "any shape");
export const device = (kind) => (kind === "cuda" ? "GPU" : "CPU");

export function bytes(value) {
  if (value == null) return NONE;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${number(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A place in a recording, as 1:02.5 or 1:00:02.5. */
export function clock(seconds) {
  const tenths = Math.round(10 * seconds);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

export function seconds(value) {
  if (value == null) return NONE;
  return value < 1 ? `${number(value * 1000)} ms` : `${number(value)} s`;
}
