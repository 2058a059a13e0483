"""The real openai and anthropic SDKs, against a loopback endpoint that is stopped before the replay."""

from tests.support.fakes import read_journal_bytes

SOURCE = """
    import asyncio, sys, anthropic, openai, shadowcap
    mode, url, key = sys.argv[1:]
    settings = {"base_url": url, "api_key": key}
    options = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
    chat, claude = openai.OpenAI(**settings).chat.completions, anthropic.Anthropic(**settings).messages

    async def concurrently():
        async with openai.AsyncOpenAI(**settings) as first, anthropic.AsyncAnthropic(**settings) as second:
            async def chunks():
                stream = await first.chat.completions.create(**options, stream=True)
                return [chunk.choices[0].delta.content async for chunk in stream]

            async def texts():
                async with second.messages.stream(**options) as stream:
                    return [text async for text in stream.text_stream]

            return await asyncio.gather(chunks(), texts(), chunks())

    with getattr(shadowcap, mode)("run.scap") as session:
        print(chat.create(**options).choices[0].message.content, claude.create(**options).content[0].text)
        print([chunk.choices[0].delta.content for chunk in chat.create(**options, stream=True)])
        with claude.stream(**options) as stream:
            print(next(stream.text_stream))
        raw = chat.with_raw_response.create(**{**options, "model": "busy"})
        print(raw.headers["x-left"], raw.retries_taken, raw.parse().id)
        print(asyncio.run(concurrently()))
    if mode == "replay":
        print(session.fidelity.matching.counts, session.fidelity.order.counts["timers"] > 0, file=sys.stderr)
        try:
            with shadowcap.replay("run.scap"):
                chat.create(**{**options, "messages": [{"role": "user", "content": "Bye"}]})
        except shadowcap.MissingCall as miss:
            print(miss, file=sys.stderr)
"""
KEY = "sk-live-tulip-marker-8f3a91c2"


def test_plain_streamed_retried_and_concurrent_calls(stoppable_servers, run_python, path):
    live = run_python(SOURCE, "record", stoppable_servers.raw, KEY).stdout
    stoppable_servers.stop()
    assert live == "Hello Hello\n['Hel', 'lo']\nHel\n9 1 c1\n" + str([["Hel", "lo"]] * 3) + "\n"
    assert KEY.encode() not in read_journal_bytes(path)
    replayed = run_python(SOURCE, "replay", stoppable_servers.raw, "dummy")
    counts, _, changed = replayed.stderr.partition("\n")
    assert (replayed.stdout, counts) == (live, "{'exact': 9} True")
    assert "body.messages[0].content   recorded 'Hi'   now 'Bye'" in changed
