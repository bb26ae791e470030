// A pool of Node's mysql2.
import mysql from "mysql2/promise";
import { setTimeout as sleep } from "node:timers/promises";

const { HOST, PORT, USER, PASSWORD, ROLE, RUN, INSERT, SELECT, PAUSE_MS } = process.env;
const pool = mysql.createPool({ host: HOST, port: PORT, user: USER, password: PASSWORD, database: "app" });

async function write(number) {
  if (number % 2 === 0) return pool.query(INSERT, [RUN, number]);
  const connection = await pool.getConnection();
  try {
    await connection.beginTransaction();
    await connection.execute(INSERT, [RUN, String(number)]);
    await connection.commit();
  } finally {
    connection.release();
  }
}

async function work(thread) {
  for (; ; await sleep(Number(PAUSE_MS))) {
    const began = Date.now();
    try {
      let number = began * 10 + thread;
      if (ROLE === "read") number = (await pool.query(SELECT, [RUN]))[0][0]?.number ?? 0;
      else await write(number);
      console.log(`ok ${began} ${Date.now()} ${number}`);
    } catch (error) {
      console.log(`error ${error.code} ${error.message}`);
    }
  }
}

await Promise.all([work(0), work(1)]);
