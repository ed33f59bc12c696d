"""Loading a model's tokenizer from a file, a folder, the Hugging Face cache or the hub."""

import asyncio
import concurrent.futures
import os
import textwrap
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from benchfleet.endpoint.workload.prompts import Count

HUB_ANSWER_SECONDS = 4.0
MAX_CAUSE_CHARACTERS = 240
DOWNLOAD_SECONDS = 120.0
FILE_NAME = "tokenizer.json"

T = TypeVar("T")


class NoTokenizerError(Exception):
    pass


async def load_tokenizer(name: str) -> Count:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, FILE_NAME)
    elif not os.path.exists(path) and not name.startswith(("/", ".", "~")) and not name.endswith(".json"):
        path = await _from_hub(name)
    if not os.path.isfile(path):
        raise NoTokenizerError(f"there is no file {path}")

    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(path)
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:  # before tokenizers 1.0, as vLLM may require
            tokenizer.no_truncation()
            tokenizer.no_padding()
    except Exception as error:  # the library raises nothing more exact
        raise NoTokenizerError(f"{path} is not a {FILE_NAME}: {_first_line(error)}") from None

    async def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    return count


async def _from_hub(name: str) -> str:
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, FILE_NAME), str):
            return cached
        # A download tries again for a long time, so first see whether the hub answers at all.
        await _within(HUB_ANSWER_SECONDS, lambda: hub.get_hf_file_metadata(hub.hf_hub_url(name, FILE_NAME)))
        return await _within(DOWNLOAD_SECONDS, lambda: hub.hf_hub_download(name, FILE_NAME))
    except TimeoutError:
        raise NoTokenizerError("the Hugging Face hub did not answer in time") from None
    except Exception as error:  # these differ between the library's versions and their HTTP clients
        raise NoTokenizerError(f"the Hugging Face hub did not give it: {_first_line(error)}") from None


async def _within(seconds: float, call: Callable[[], T]) -> T:
    """Run a blocking call with a timeout. It gets a daemon thread, as an executor's would delay our exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wait_for(asyncio.wrap_future(future), seconds)


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0].partition(" (Request ID")[0]
    return textwrap.shorten(line, MAX_CAUSE_CHARACTERS, placeholder="...") or type(error).__name__
