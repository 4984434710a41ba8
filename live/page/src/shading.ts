// Shades a chart's gaps.

import type { IPrimitivePaneRenderer, ISeriesPrimitive } from "lightweight-charts";
import { type Gap, ms } from "./api.ts";
import { explain } from "./diagnosis.ts";
import { colour } from "./theme.ts";

const WIDTH_MIN = 4;
const EMPTY_MAX = 40;

/** A chart closes up where it has no bar, so a gap is given some empty ones. `step` is 0 for ticks. */
export function emptyTimes(gaps: Gap[], step: number, first: number, last: number): number[] {
  return gaps.flatMap((gap) => {
    const [from, to] = [Math.max(ms(gap.from), first), Math.min(ms(gap.to), last)];
    const unit = step || 1;
    const stride = Math.max(Math.ceil((to - from) / unit / EMPTY_MAX), 1) * unit;
    const start = from + ((((first - from) % unit) + unit) % unit);
    return Array.from({ length: Math.max(Math.ceil((to - start) / stride), 0) }, (_, at) => start + at * stride);
  });
}

/** `place` gives the x of a time. */
export function shading(gaps: () => Gap[], place: (ms: number) => number): ISeriesPrimitive {
  const renderer: IPrimitivePaneRenderer = {
    draw: (target) =>
      target.useMediaCoordinateSpace(({ context, mediaSize }) => {
        for (const gap of gaps()) {
          const left = place(ms(gap.from));
          const width = Math.max(place(ms(gap.to)) - left, WIDTH_MIN);
          context.fillStyle = colour("gap");
          context.fillRect(left, 0, width, mediaSize.height);
          context.fillStyle = colour("warn");
          context.fillRect(left, 0, width, 2);
          context.font = "11px system-ui";
          const label = explain(gap.reason);
          if (context.measureText(label).width < width - 8) context.fillText(label, left + 4, 44);
        }
      }),
  };
  const views = [{ renderer: () => renderer, zOrder: () => "bottom" as const }];
  return { paneViews: () => views };
}
