// The card of answer mode and check mode: what was decided, on which number, and why.

import { post } from "./api.js";
import { action, badge, element, fact, figure, marked, show, tree } from "./dom.js";

const REASONS = {
  unsure: "its confidence is too low for that accuracy",
  unfamiliar: "this is unlike what the verifier was trained on",
  cut_off: "every candidate was cut off at the length that the verifier was trained with",
  declined: "the model said that it does not know",
  withdrawn: "this accuracy is withdrawn until a review certifies it again",
};

export function showDecision({ node, facts, text }, reply, { inputs, parameters }, isRecorded) {
  const [reason, confidence, by] = [reply.reason[0], reply.confidence[0], reply.answered_by?.[0] ?? "local"];
  const [given, refused] = reply.accepted ? ["accepted", "flagged"] : ["answered", "abstained"];
  show(
    facts,
    reason ? badge(refused, "capped") : badge(by === "local" ? given : `answered by ${by}`, "succeeded"),
    confidence !== null && by === "local" && fact("confidence", confidence.toFixed(3)),
    reply.samples && fact("samples", figure(reply.samples[0])),
  );
  if (reply.accepted) {
    const { question, ...passages } = typeof inputs === "string" ? {} : inputs;
    show(text, ...marked(parameters.answers[0], reply.spans?.[0]));
    if (Object.values(passages).some(Boolean)) node.append(element("div", { class: "halves" }, text, tree(JSON.parse(JSON.stringify(passages)))));
    if (reason) node.append(element("small", {}, `Flagged: ${REASONS[reason] ?? reason}.`));
  } else if (reason) {
    show(text, `No answer: ${REASONS[reason] ?? reason}.`);
    const candidate = element("p", { class: "candidate" }, reply.generated[0]);
    node.append(element("details", {}, element("summary", {}, "The best candidate"), candidate));
  } else {
    show(text, reply.answer[0]);
  }
  if (isRecorded && !reason && by === "local") node.append(...thumbs(reply.answer_id[0]));
}

function thumbs(answer_id) {
  const error = element("p", { class: "error", role: "alert" });
  const buttons = [["It is right", 1], ["It is wrong", 0]].map(([text, label]) => {
    const button = element("button", { type: "button", class: `label-${label}`, "aria-pressed": false }, text);
    button.onclick = action(error, async () => {
      await post("feedback", { answer_id, label });
      for (const each of buttons) each.ariaPressed = each === button;
    });
    return button;
  });
  return [element("div", { class: "row" }, ...buttons, element("small", {}, "Feedback trains the next version.")), error];
}
