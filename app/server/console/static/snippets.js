// A request as code to paste. The API key is named, and never written out.

/** JSON, which Python reads too, with no character that a terminal would act on or an editor hide. */
function json(value) {
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, escaped);
}

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function pythonValue(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(pythonValue).join(", ")}]`;
  if (typeof value !== "object") return json(value);
  return `{${Object.entries(value).filter(([, item]) => item !== undefined).map(([key, item]) => `${json(key)}: ${pythonValue(item)}`).join(", ")}}`;
}

const PRINTED = {
  generate: "result.generated, result.hit_cap, result.hidden.shape",
  embed: "result.hit_cap, result.hidden.shape",
  answer: "result.answer, result.confidence, result.reason",
  check: "result.accepted, result.confidence, result.spans",
};

export function asCurl(server, body, hasKey) {
  return [
    `curl -sS ${shellWord(`${server}/predict`)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $LASTTOKEN_API_KEY"'] : []),
    `--data-raw ${shellWord(json(body))}`,
  ].join(" \\\n  ");
}

export function asPython(server, { inputs, parameters: { mode = "generate", ...parameters } }, hasKey) {
  return [
    "from lasttoken import Client",
    "",
    `client = Client(${json(server)})${hasKey ? "  # reads LASTTOKEN_API_KEY" : ""}`,
    `result = client.${mode}(`,
    `    ${pythonValue(inputs)},`,
    ...Object.entries(parameters).map(([name, value]) => `    ${name}=${pythonValue(value)},`),
    ")",
    `print(${PRINTED[mode]})`,
    ...(parameters.verifier && !["answer", "check"].includes(mode) ? ["print(result.score)  # None where an answer was cut off"] : []),
    "",
  ].join("\n");
}
