// What both pages share: building elements, and calling the API with the token.

/** Children that are strings become text nodes, so an id can never be read as markup. */
export function element(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

export function fill(id, children) {
  document.getElementById(id).replaceChildren(...children.filter(Boolean));
}

export function meter(share, colour) {
  const bar = element("i", {});
  bar.style.width = `${100 * share}%`;
  return element(`span.meter.${colour}`, {}, bar);
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 100) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
}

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
  const content = await response.json();
  if (!response.ok) throw new Error(content.error);
  return content;
}

export function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return rows.length > 0 && element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
}
