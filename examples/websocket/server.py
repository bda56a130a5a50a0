"""Serves dsh sessions to WebSocket clients on this machine. Requires `pip install websockets`.

The server prints its URL and a token, which a client must send as `Authorization: Bearer TOKEN`. Anyone who has the
token can run commands with dsh's permissions. Every message is a JSON object. A client starts a turn by sending:

    {"prompt": "...", "session": "ID"}    Omit "session" to create a session.

The server sends these messages, in order:

    {"session": "ID"}                     The session that runs the turn.
    {"text": "..."}                       Any number of chunks of the model's replies.
    {"retry": "..."}                      Between chunks: dsh is retrying, so discard the text of the current reply.
    {"status": "...", "answer": "..."}    The result of the turn.

If the message is invalid or dsh raises an error, the server sends {"error": "..."} in place of the remaining messages.
"""

import asyncio
import json
import secrets
from http import HTTPStatus

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from dsh_cli.api import Dsh, DshError, Retrying, TextDelta

TOKEN = secrets.token_urlsafe()


def require_token(connection, request):
    """Return a 401 response unless `request` has the token. Returning None accepts the connection."""
    authorization = " ".join(request.headers.get_all("Authorization")).encode(errors="replace")
    if not secrets.compare_digest(authorization, f"Bearer {TOKEN}".encode()):
        return connection.respond(
            HTTPStatus.UNAUTHORIZED,
            "Missing or invalid token. Send `Authorization: Bearer TOKEN` with the token that the server printed.\n",
        )
    return None


async def handle_message(tree, connection, message, attached_session_ids):
    """Run the turn that `message` requests, and stream it to `connection`."""
    match json.loads(message):
        case {"prompt": str(prompt), **other_fields} if isinstance(other_fields.get("session", ""), str):
            session_id = other_fields.get("session") or (await tree.create(prompt)).id
        case _:
            raise ValueError('Invalid message. Send {"prompt": "...", "session": "ID"}, where "session" is optional.')
    # The connection becomes a holder of the session, which keeps the session open.
    session = await tree.attach(session_id, connection)
    attached_session_ids.add(session.id)
    await connection.send(json.dumps({"session": session_id}))
    # If the client disconnects, the next `send` raises ConnectionClosed, and leaving this block interrupts the turn.
    async with tree.stream(session_id, prompt) as stream:
        async for event in stream:
            if isinstance(event, TextDelta):
                await connection.send(json.dumps({"text": event.text}))
            elif isinstance(event, Retrying):
                await connection.send(json.dumps({"retry": event.reason}))
        result = await stream.result()
    await connection.send(json.dumps({"status": result.status, "answer": result.text}))


async def main():
    async with Dsh(settings={"tree": {"idleTtlMs": 30_000}}) as dsh:

        async def handle_connection(connection):
            attached_session_ids = set()
            try:
                async for message in connection:
                    try:
                        await handle_message(dsh.tree, connection, message, attached_session_ids)
                    except (DshError, ValueError) as error:
                        await connection.send(json.dumps({"error": str(error)}))
            except ConnectionClosed:
                pass
            finally:
                for session_id in attached_session_ids:
                    await dsh.tree.detach(session_id, connection)

        # `origins=[None]` rejects any request that has an Origin header, so that a web page cannot connect.
        async with serve(handle_connection, "127.0.0.1", 0, process_request=require_token, origins=[None]) as server:
            port = server.sockets[0].getsockname()[1]
            print(f"ws://127.0.0.1:{port} {TOKEN}", flush=True)
            await server.serve_forever()


asyncio.run(main())
