// Light and dark. The colours are in the style sheet, and charts read them from there.

import { ColorType, type IChartApi } from "lightweight-charts";

const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");
const changes = new EventTarget();

function apply() {
  root.dataset.theme = localStorage.getItem("theme") ?? (system.matches ? "dark" : "light");
  changes.dispatchEvent(new Event("change"));
}

export function toggle() {
  localStorage.setItem("theme", root.dataset.theme === "dark" ? "light" : "dark");
  apply();
}

export const colour = (name: string) => getComputedStyle(root).getPropertyValue(`--${name}`);

/** Keep a chart in the page's colours, and remove it at the end. */
export function dress(chart: IChartApi, signal: AbortSignal, paintSeries: () => void) {
  const paint = () => {
    const [lines, scale] = [{ color: colour("grid") }, { borderColor: colour("line") }];
    const cross = { labelBackgroundColor: colour("label") };
    chart.applyOptions({
      // The library's own logo needs an inline style, so the page's footer gives the credit.
      layout: {
        background: { type: ColorType.Solid, color: colour("panel") },
        textColor: colour("dim"),
        fontFamily: getComputedStyle(root).fontFamily,
        attributionLogo: false,
      },
      grid: { vertLines: lines, horzLines: lines },
      crosshair: { vertLine: cross, horzLine: cross },
      rightPriceScale: scale,
      timeScale: scale,
    });
    paintSeries();
  };
  paint();
  changes.addEventListener("change", paint, { signal });
  signal.addEventListener("abort", () => chart.remove(), { once: true });
}

system.addEventListener("change", apply);
apply();
