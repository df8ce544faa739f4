// Prints a line for each delivery. It reads WEBHOOK_SECRET, HOST and PORT. With --http2 it speaks HTTP/2.

import http from "node:http";
import http2 from "node:http2";

import { Rejected, Verifier } from "sendoff";

const verifier = new Verifier({ secret: process.env.WEBHOOK_SECRET });

/**
 * @param {http.IncomingMessage | http2.Http2ServerRequest} request
 * @param {http.ServerResponse | http2.Http2ServerResponse} response
 */
async function receive(request, response) {
  try {
    const { id, attempt, metadata } = await verifier.verify(request.headers, request);
    console.log(JSON.stringify({ id, attempt, metadata }));
    response.statusCode = 204;
    response.end();
  } catch (error) {
    if (!(error instanceof Rejected)) throw error;
    response.statusCode = error.status;
    response.end(error.message);
  }
}

const server = process.argv.includes("--http2")
  ? http2.createServer(receive)
  : http.createServer(receive);
server.listen(Number(process.env.PORT ?? 8080), process.env.HOST ?? "127.0.0.1");
