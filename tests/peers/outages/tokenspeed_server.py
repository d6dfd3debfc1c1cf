"""Stock TokenSpeed with a route for completions, so that its callers can time out as vLLM's do.

It runs in the engines' environment: tokenspeed_server.py PORT [engine flags]
"""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4] / "shared" / "engines"))

import run_tokenspeed as stock


async def serve(frontend, port):
    async def generate(body):
        sampling = {"max_new_tokens": body["max_tokens"]}
        request = stock.io_struct.GenerateReqInput(
            text=body["prompt"], sampling_params=sampling, stream=True
        )
        async for _ in frontend.generate_request(request):
            pass

    async def answer(reader, writer):
        with contextlib.closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1]))
            work = asyncio.create_task(generate(json.loads(body)))
            hang_up = asyncio.create_task(reader.read())
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                writer.write(b"HTTP/1.0 %d -\r\n\r\n" % (500 if work.exception() else 200))
            work.cancel()  # The frontend then aborts the request.
            hang_up.cancel()

    frontend.auto_create_handle_loop()
    await (await asyncio.start_server(answer, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    port, *flags = sys.argv[1:]
    arguments = stock.prepare_server_args(["--model", stock.model.folder(), *stock.FLAGS, *flags])
    asyncio.run(serve(stock.engine._launch_subprocesses(arguments)[0], int(port)))
