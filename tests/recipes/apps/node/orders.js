const Database = require("better-sqlite3");

const db = new Database("app.db", { timeout: 30000 });
db.pragma("journal_mode = WAL");
db.pragma("synchronous = FULL");
db.exec(require("node:fs").readFileSync("relay.sql", "utf8")); // From `relay schema > relay.sql`.
db.exec("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, total INTEGER)");

const addOrder = db.prepare("INSERT INTO orders VALUES (?, ?)");
const enqueue = db.prepare("INSERT INTO relay_outbox (subject, body, key) VALUES (?, ?, ?)");

const placeOrder = db.transaction((id, total) => {
  addOrder.run(id, total);
  enqueue.run("orders.created", JSON.stringify({ id }), `order-${id}`);
  if (total > 100) throw new Error("card declined");
}).immediate;

placeOrder(1, 30); // The order and its message are committed.
try {
  placeOrder(2, 500); // Both are rolled back.
} catch (error) {
  console.log(error.message);
}
