"""A WebSocket echo server over TLS, from the stock library."""

import asyncio
import ssl

from websockets.asyncio.server import serve


async def echo(link):
    async for message in link:
        await link.send(message)


async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/tmp/tls.pem")
    async with serve(echo, "0.0.0.0", 7000, ssl=context, ping_interval=None) as server:
        await server.serve_forever()


asyncio.run(main())
