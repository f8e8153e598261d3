import { html, useLayoutEffect, useRef } from "../shared/ui.js";
import uPlot from "../vendor/uplot.js";
import { SECONDS } from "./samples.js";

const HEIGHT = 76;

/** An area plot of `values` at `ages`, which are seconds before now. Its colours are the element's own. */
export function Plot({ ages, values, top }) {
  const [element, plot] = [useRef(), useRef()];
  useLayoutEffect(() => {
    const style = getComputedStyle(element.current);
    const points = { show: ({ data }) => data[1].filter(Number.isFinite).length === 1, fill: () => style.color }; // too few for a line
    const line = { width: 2, spanGaps: true, stroke: () => style.color, fill: () => style.outlineColor, points };
    const options = { width: element.current.clientWidth, height: HEIGHT, padding: [2, 0, 2, 0], series: [{}, line] };
    const hidden = { show: false };
    const scales = { x: { time: false, range: [-SECONDS, 0] }, y: { auto: false } };
    plot.current = new uPlot({ ...options, scales, axes: [hidden, hidden], legend: hidden, cursor: hidden }, [[], []], element.current);
    const observer = new ResizeObserver(([{ contentRect }]) => plot.current.setSize({ width: contentRect.width, height: HEIGHT }));
    observer.observe(element.current);
    return () => (observer.disconnect(), plot.current.destroy());
  }, []);
  useLayoutEffect(() => {
    plot.current.batch(() => {
      plot.current.setData([ages.map((age) => -age), values]);
      plot.current.setScale("y", { min: 0, max: top });
    });
  });
  return html`<div class="canvas" ref=${element} aria-hidden="true" />`;
}
