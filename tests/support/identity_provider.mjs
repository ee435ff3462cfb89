// Runs oidc-provider with its own development pages. Arguments: the install folder, the port, and a JSON file that has
// `client` and `accounts`. The accounts are read afresh each time, so that a test can change someone's groups.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const [folder, port, file] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));
const read = () => JSON.parse(readFileSync(file, "utf8"));

new Provider(`http://127.0.0.1:${port}`, {
  clients: [read().client],
  claims: { profile: ["preferred_username"], email: ["email"], groups: ["groups", "realm"] },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ ...read().accounts[sub], sub }) }),
}).listen(port, "127.0.0.1");

// Standard input closes when the tests end, however they end.
process.stdin.on("end", () => process.exit()).resume();
