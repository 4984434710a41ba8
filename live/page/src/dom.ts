// Builds elements. Text only ever enters the page as a text node or an attribute's value.

export type Child = Node | string | false | null | undefined;
type Attributes = Record<string, string | number | boolean | undefined | ((event: never) => unknown)>;

function fill<E extends Element>(element: E, attributes: Attributes, children: Child[]): E {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value as EventListener);
    else if (value !== undefined && value !== false) element.setAttribute(name, `${value}`);
  }
  return show(element, ...children);
}

export function show<E extends Element>(element: E, ...children: Child[]): E {
  element.replaceChildren(...(children.filter((child) => !!child) as (Node | string)[]));
  return element;
}

/** Like `show`, but what has not changed is left alone, so that it keeps the focus and the selection. */
export function update(element: Element, ...children: Child[]) {
  const draft = show(element.cloneNode() as Element, ...children);
  if (draft.isEqualNode(element)) return;
  const focused = element.contains(document.activeElement) && document.activeElement?.ariaLabel;
  element.replaceChildren(...draft.childNodes);
  if (focused) element.querySelector<HTMLElement>(`[aria-label="${CSS.escape(focused)}"]`)?.focus();
}

export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag: string, attributes: Attributes = {}, ...children: Child[]) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function find(selector: string): HTMLElement {
  return document.querySelector(selector) as HTMLElement;
}

/** A heading that ends in a space is of a column of numbers. */
export function table(headings: string[], rows: Child[][], whenEmpty: string) {
  if (!rows.length) return h("p", { class: "none" }, whenEmpty);
  const kind = (at: number) => ({ class: headings[at]?.endsWith(" ") ? "number" : undefined });
  return h(
    "table",
    {},
    h("thead", {}, h("tr", {}, ...headings.map((heading, at) => h("th", kind(at), heading)))),
    h("tbody", {}, ...rows.map((row) => h("tr", {}, ...row.map((cell, at) => h("td", kind(at), cell))))),
  );
}

export type Tone = "good" | "warn" | "bad" | "plain";

export const badge = (tone: Tone, text: string) => h("span", { class: `badge ${tone}` }, text);
