// A line chart with a cursor, which the pointer or the arrow keys move.

import { h, show, svg } from "./dom.js";
import { swatch } from "./widgets.js";

const [LEAST_MARGIN, TOP, PLOT_HEIGHT, LANE_HEIGHT, FOOT] = [62, 8, 140, 24, 22];
const RULES = 4;
/** No less than that of a letter in a label. */
const LETTER_WIDTH = 7;

/** The gap between rules: 1, 2 or 5 times a power of ten, or for bytes a power of two. */
function ruleGap(highest, isBinary) {
  const least = (highest || RULES) / RULES;
  if (isBinary) return 2 ** Math.max(0, Math.ceil(Math.log2(least)));
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((gap) => gap >= least);
}

/** Splits values at their gaps, into runs of [index, value]. */
function runs(values) {
  const found = [];
  values.forEach((value, index) => {
    if (value == null) return;
    if (values[index - 1] == null) found.push([]);
    found.at(-1).push([index, value]);
  });
  return found;
}

/**
 * Gives an element, and `draw`, which takes:
 * - `series`: [{label, colour, values, summary, isFaint}], all of one length, with null for a gap;
 * - `ends`: the labels of the axis' two ends;
 * - `describe(index)`: the caption while the cursor is there, and `hint`: the caption while it is not;
 * - `lanes`: [{label, blocks: [{index, colour, isOdd}]}], drawn under the lines.
 */
export function chart(label, { format, isBinary = false, isStepped = false }) {
  let data, cursor, marker, width, left;
  const length = () => data.series[0].values.length;
  const x = (index) => left + (index * (width - left)) / length();

  function point(index) {
    cursor = index == null ? null : Math.max(0, Math.min(length() - 1, index));
    const figure = (series) => (cursor == null ? series.summary : format(series.values[cursor]));
    show(
      legend,
      data.series.map((series) => swatch(series.colour, series.label, " ", h("span.quiet", figure(series)))),
    );
    show(caption, cursor == null ? data.hint : data.describe(cursor));
    marker?.setAttribute("transform", `translate(${cursor == null ? -10 : x(cursor + 0.5)})`);
  }

  function onkeydown(event) {
    const from = cursor ?? -1;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    point(to);
  }

  function lines(y, { colour, values, isFaint }, isAlone) {
    const corners = ([index, value]) => (isStepped ? [0, 1] : [0.5]).map((part) => `${x(index + part)},${y(value)}`);
    const style = { "--colour": colour };
    return runs(values).map((run) => {
      const points = run.flatMap(corners);
      const floor = [points.at(-1), points[0]].map((corner) => `${corner.split(",")[0]},${y(0)}`);
      return [
        isAlone && svg("polygon", { class: "area", style, points: [...points, ...floor].join(" ") }),
        svg("path", { class: isFaint ? "line faint" : "line", style, d: `M${points[0]}L${points.join(" ")}` }),
      ];
    });
  }

  function lane({ label, blocks }, row) {
    const top = TOP + PLOT_HEIGHT + 12 + row * LANE_HEIGHT;
    const pitch = x(1) - x(0);
    const size = { y: top, width: pitch > 4 ? pitch - 1 : pitch, height: LANE_HEIGHT - 6, rx: pitch > 8 ? 2 : 0 };
    const block = ({ index, colour, isOdd }) =>
      svg("rect", { class: isOdd ? "block odd" : "block", style: { "--colour": colour }, x: x(index), ...size });
    const room = Math.floor((left - 8) / LETTER_WIDTH);
    const text = label.length > room ? `…${label.slice(1 - room)}` : label;
    return [svg("text", { x: left - 8, y: top + 13, "text-anchor": "end" }, text), blocks.map(block)];
  }

  function draw(next = data) {
    data = next;
    width = plot.clientWidth;
    if (!data || !width) return;
    const { series, ends, lanes = [] } = data;
    const longest = Math.max(0, ...lanes.map(({ label }) => label.length));
    left = Math.max(LEAST_MARGIN, Math.min(width / 3, 8 + longest * LETTER_WIDTH));
    const highest = series.flatMap(({ values }) => values).reduce((most, value) => Math.max(most, value ?? 0), 0);
    const gap = ruleGap(highest, isBinary);
    const rules = highest ? Math.ceil(highest / gap) : 1;
    const y = (value) => TOP + PLOT_HEIGHT * (1 - value / (gap * rules));
    const bottom = TOP + PLOT_HEIGHT + (lanes.length && 8 + lanes.length * LANE_HEIGHT);
    const rule = (_, index) => [
      svg("line", { class: "rule", x1: left, x2: width, y1: y(index * gap), y2: y(index * gap) }),
      svg("text", { x: left - 8, y: y(index * gap) + 4, "text-anchor": "end" }, format(index * gap)),
    ];
    marker = svg("line", { class: "cursor", y1: TOP, y2: bottom });
    plot.setAttribute("height", bottom + FOOT);
    const strong = series.filter(({ isFaint }) => !isFaint);
    show(
      plot,
      Array.from({ length: rules + 1 }, rule),
      series.filter(({ isFaint }) => isFaint).map((each) => lines(y, each, false)),
      strong.map((each) => lines(y, each, strong.length === 1)),
      lanes.map(lane),
      svg("text", { x: left, y: bottom + 16 }, ends[0]),
      svg("text", { x: width, y: bottom + 16, "text-anchor": "end" }, ends[1]),
      marker,
    );
    point(cursor);
  }

  const plot = svg("svg", {
    role: "img",
    tabindex: 0,
    "aria-label": `${label}. The arrow keys move a cursor.`,
    onkeydown,
    onpointermove: ({ offsetX }) => point(Math.floor(((offsetX - left) / (width - left)) * length())),
    onpointerleave: () => point(null),
    onfocus: () => (caption.ariaLive = "polite"),
    onblur() {
      caption.ariaLive = null;
      point(null);
    },
  });
  const [legend, caption] = [h("div.row.legend"), h("figcaption")];
  // In the next frame, since drawing may change the height that is being observed.
  new ResizeObserver(() => plot.clientWidth !== width && requestAnimationFrame(() => draw())).observe(plot);
  return { element: h("figure.chart", legend, plot, caption), draw };
}
