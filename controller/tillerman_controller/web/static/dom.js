// Elements are built from nodes and text, never from markup, so whatever a person or a server wrote stays text.

const SVG = new Set(["svg", "path", "rect", "line", "title"]);

// h("p.note.warning", { title: "…" }, children…). Children that are false, null or undefined are left out.
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries({ class: classes.join(" ").trim() || null, ...attributes })) {
    if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...rest.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

// Changes only what differs, so that a refresh takes away no selection, focus or click.
export function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((fresh, place) => {
    const node = old[place];
    if (!node) parent.append(fresh);
    else if (node.nodeName !== fresh.nodeName) node.replaceWith(fresh);
    else if (node.nodeType === Node.TEXT_NODE) node.data === fresh.data || (node.data = fresh.data);
    else {
      for (const key of node.getAttributeNames()) if (!fresh.hasAttribute(key)) node.removeAttribute(key);
      for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
      update(node, [...fresh.childNodes]);
    }
  });
  old.slice(children.length).forEach((node) => node.remove());
}

export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const link = (text, ...parts) => h("a", { href: `#/${parts.map(encodeURIComponent).join("/")}` }, text);
export const more = (text, ...parts) => h("span.more", link(text, ...parts));
export const panel = (title, ...children) => h("section.panel", h("h2", title), children);
export const words = (name) => name.replaceAll("_", " ");
export const clock = (time) => new Date(time).toISOString().slice(11, 19);
export const moment = (time) => `${new Date(time).toISOString().slice(0, 10)} ${clock(time)} UTC`;
export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;

// A message names its commands between backticks.
export const prose = (text) => text.split(/`(tillerman [^`]*)`/).map((part, place) => (place % 2 ? h("code", part) : part));

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
