// Draws openapi.json, with a form to try each operation.

import { code, element, json, prose, request } from "./page.js";

const table = (rows) => element("table", {}, ...rows.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)))));

/** A schema in a few words, with links to those that it names. */
function shape(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return [element("a", { href: `#${name}` }, name)];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((one, index) => [index ? " | " : "", ...shape(one)]);
  if (schema.enum) return [schema.enum.map((value) => JSON.stringify(value)).join(" | ")];
  if (schema.items) return ["[", ...shape(schema.items), "]", schema.maxItems ? ` up to ${schema.maxItems}` : ""];
  if (schema.additionalProperties) return ["{name: ", ...shape(schema.additionalProperties), "}"];
  return [schema.type];
}

const contentShape = ({ content }) => element("code", {}, ...shape(Object.values(content)[0].schema));

function trial(path, { parameters, requestBody }) {
  const inputs = parameters.map(({ name, required, schema }) => element("input", { name, required, placeholder: schema.type }));
  const example = requestBody?.content["application/json"].example;
  const body = example && element("textarea", { rows: 3, ariaLabel: "Body", value: JSON.stringify(example) });
  const output = element("pre", {});
  const onsubmit = async (event) => {
    event.preventDefault();
    const query = new URLSearchParams();
    let filled = path.slice(1);
    for (const { name, value, required } of inputs) {
      if (required) filled = filled.replace(`{${name}}`, encodeURIComponent(value));
      else if (value) query.set(name, value);
    }
    try {
      const response = await request(`${filled}?${query}`, body?.value);
      const isJson = response.headers.get("Content-Type").includes("json");
      output.textContent = `${response.status}\n${isJson ? JSON.stringify(await response.json(), null, 2) : await response.text()}`;
    } catch (error) {
      output.textContent = error.message;
    }
  };
  const labels = parameters.map(({ name, description }, index) =>
    element("label", {}, code(`${name} `), inputs[index], element("span.faint", {}, ...prose(` ${description}`))),
  );
  return [element("form", { onsubmit }, ...labels, body, element("button", {}, "Send")), output];
}

function operation(path, method, described) {
  const responses = Object.entries(described.responses);
  return element(
    "details.card",
    { id: described.operationId, open: described.operationId === "rank" },
    element("summary", {}, element(`span.pill.${method === "get" ? "other" : "good"}`, {}, method.toUpperCase()), code(path), described.summary),
    element("p", {}, ...prose(described.description)),
    described.requestBody && element("p", {}, "Body: ", contentShape(described.requestBody)),
    table(responses.map(([status, response]) => [code(status), contentShape(response), element("span", {}, ...prose(response.description))])),
    ...trial(path, described),
  );
}

function schema([name, { description, properties, required }]) {
  const rows = Object.entries(properties).map(([field, own]) => [
    code(required.includes(field) ? field : `${field}?`),
    element("code.faint", {}, ...shape(own)),
  ]);
  return element("section.card", { id: name }, element("h3", {}, name), element("p", {}, ...prose(description)), table(rows));
}

const { paths, components } = await json("openapi.json");
document.querySelector("main").append(
  ...Object.entries(paths).flatMap(([path, methods]) => Object.entries(methods).map(([method, one]) => operation(path, method, one))),
  element("h2", {}, "Schemas"),
  ...Object.entries(components.schemas).map(schema),
);
