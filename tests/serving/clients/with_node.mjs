// A tool loop that needs only Node's own fetch. It sends each turn's results with previous_response_id.
import { readFileSync } from "node:fs";

const parameters = { type: "object", properties: { a: { type: "integer" }, b: { type: "integer" } } };
const tools = [{ type: "function", name: "add", description: "Add two numbers.", parameters }];

let request = { input: JSON.parse(readFileSync(0, "utf8")).prompt };
for (let turn = 0; ; turn++) {
  const answer = await fetch(`${process.env.OPENAI_BASE_URL}/responses`, {
    method: "POST",
    headers: { authorization: `Bearer ${process.env.OPENAI_API_KEY}`, "content-type": "application/json" },
    body: JSON.stringify({ model: "gpt-4o", tools, ...request }),
  });
  if (!answer.ok) throw new Error(await answer.text());
  const { id, output } = await answer.json();
  const calls = output.filter((item) => item.type === "function_call");
  if (calls.length === 0) {
    console.log(output.at(-1).content[0].text.length + turn);
    break;
  }
  const input = calls.map((call) => {
    const { a, b } = JSON.parse(call.arguments);
    return { type: "function_call_output", call_id: call.call_id, output: String(a + b) };
  });
  request = { input, previous_response_id: id };
}
