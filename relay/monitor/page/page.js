"use strict";

const EVERY_MS = 2000;
const PATIENCE_MS = 5000;

function show(fresh) {
  document.title = fresh.title;
  document.querySelector("link[rel=icon]").href = fresh.querySelector("link[rel=icon]").href;
  const main = document.querySelector("main");
  const parts = [...fresh.querySelector("main").children];
  const selection = getSelection();
  const name = (part) => part.id || part.tagName + part.className;
  const shown = new Map([...main.children].map((part) => [name(part), part]));
  let previous = null;
  for (const part of parts) {
    const old = shown.get(name(part));
    shown.delete(name(part));
    // A part stays as it is while somebody is copying from it.
    if (old && !selection.isCollapsed && selection.containsNode(old, true)) {
      previous = old;
      continue;
    }
    const scrolled = old?.querySelector(".scroll")?.scrollLeft;
    old?.remove();
    previous ? previous.after(part) : main.prepend(part);
    if (scrolled) part.querySelector(".scroll").scrollLeft = scrolled;
    previous = part;
  }
  for (const gone of shown.values()) gone.remove();
}

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    const address = location.origin + location.pathname;
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(response.statusText);
    show(new DOMParser().parseFromString(await response.text(), "text/html"));
    offline.hidden = true;
  } catch {
    offline.hidden = false;
    document.title = "Not answering · relay";
  }
  setTimeout(refresh, EVERY_MS);
}

setTimeout(refresh, EVERY_MS);
