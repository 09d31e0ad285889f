// What both pages share: building elements, and calling the API with the token.

/** Children that are strings become text nodes, so an id can never be read as markup. */
export function element(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

export const byId = (id) => document.getElementById(id);

/** Changes only what differs, so that the focus, a selection and a scroll position all stay. */
export function fill(parent, children) {
  const wanted = children.filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(next);
    else if (present.nodeName !== next.nodeName) present.replaceWith(next);
    else if (present.isEqualNode(next)) return;
    else if (present instanceof Text) present.data = next.data;
    else {
      for (const name of new Set([...present.getAttributeNames(), ...next.getAttributeNames()])) {
        if (name === "style") present.style.cssText = next.style.cssText; // the policy refuses the attribute
        else if (next.hasAttribute(name)) present.setAttribute(name, next.getAttribute(name));
        else if (name !== "open") present.removeAttribute(name); // that one is the reader's choice
      }
      fill(present, [...next.childNodes]);
    }
  });
}

/** A mark that covers its parent's width from one share of it to another. */
export function mark(name, from, to) {
  const made = element(name, {});
  made.style.left = `${100 * Math.min(from, to)}%`;
  made.style.width = `${100 * Math.abs(to - from)}%`;
  return made;
}

export const meter = (share, colour) => element(`span.meter.${colour}`, {}, mark("i", 0, share));
export const pill = (colour, text) => element(`span.pill.${colour}`, {}, text);
export const code = (text) => element("code", {}, text);

/** What stands between backticks becomes code. */
export const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? code(part) : part));

let asking = null;

/** The token lives in this tab alone, and travels only in a header. */
function askForToken() {
  asking ??= new Promise((done) => {
    const field = element("input", { type: "password", required: true, pattern: "[!-~]+", ariaLabel: "Token" });
    const words = sessionStorage.token ? "That token was refused." : "Enter this deployment's http_token.";
    const form = element("form", {}, element("p", {}, words), field, element("button", {}, "Open"));
    const dialog = element("dialog", {}, form);
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.token = field.value;
      dialog.close();
    };
    dialog.onclose = () => {
      dialog.remove();
      asking = null;
      done();
    };
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}

/** GET, or POST if there is a body. */
export async function request(path, body) {
  for (;;) {
    const response = await fetch(path, {
      method: body === undefined ? "GET" : "POST",
      headers: sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {},
      body,
      signal: AbortSignal.timeout(15000),
    });
    if (response.status !== 401) return response;
    await askForToken();
  }
}

export async function json(path, body) {
  const response = await request(path, JSON.stringify(body));
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({})); // a proxy's is not JSON
  throw new Error(refusal.error ?? `HTTP ${response.status}`);
}

export function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return rows.length > 0 && element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
}
