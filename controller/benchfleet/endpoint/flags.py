"""Turns flags and environment variables into the plan of a load test."""

import argparse
import math
import os
import re
import secrets
from dataclasses import replace
from pathlib import Path

from benchfleet.endpoint.address import Address, parse_address
from benchfleet.endpoint.extras import parse_extra_body, parse_headers
from benchfleet.endpoint.plan import (
    DEFAULT_CONCURRENCIES,
    MAX_IN_FLIGHT,
    MAX_RATE,
    MAX_REQUESTS,
    MAX_TOKENS,
    MIN_RATE,
    Plan,
)
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import parse_duration

DEFAULT_OUTPUT_DIR = "benchmarks/results"
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
DEFAULT_ISL, DEFAULT_STD, DEFAULT_OSL = 2000, 10, 256
MAX_PREFIXES = 100_000
MAX_TURNS = 1000
MAX_LEVELS = 1000
MAX_GPUS = 100_000

_OBJECTIVES = {"ttft": "ttft", "itl": "itl", "tpot": "itl", "latency": "latency", "e2el": "latency", "e2e": "latency"}


def make_plan(args: argparse.Namespace) -> Plan:
    for flag, value in (("--benchmark-name", args.benchmark_name), ("--endpoint-url", args.endpoint_url)):
        if value is None:
            raise InputError(f"{flag} is required\nsee `benchfleet endpoint --help`")
    name, address, levels = _name(args.benchmark_name), parse_address(args.endpoint_url), _levels(args)
    if args.endpoint_type and address.api not in (None, args.endpoint_type):
        raise InputError(f"--endpoint-url names the {address.api} route, but --endpoint-type is {args.endpoint_type}")
    slo_ms = _objectives(args.slo)
    if args.find_max and not slo_ms:
        raise InputError("--find-max needs objectives, such as --slo ttft=500ms,itl=50ms")
    if args.find_max and len(levels) < 2 and args.replay is None:
        raise InputError("--find-max needs a lowest and a highest level, such as --concurrency 1,512 or --rate 1,100")
    _check_workload(args)
    return Plan(
        name=name,
        address=address,
        api=args.endpoint_type or address.api or "chat",
        api_key=_api_key(args.api_key_env, address),
        headers=parse_headers(args.header),
        extra_body=parse_extra_body(args.extra_body),
        metrics_address=_metrics_address(args.server_metrics, address),
        model=_text("--model", args.model),
        tokenizer=_text("--tokenizer", args.tokenizer),
        isl=DEFAULT_ISL if args.isl is None else _whole("--isl", args.isl, 1, MAX_TOKENS),
        std=float(DEFAULT_STD) if args.std is None else _number("--std", args.std, 0, MAX_TOKENS),
        osl=DEFAULT_OSL if args.osl is None else _whole("--osl", args.osl, 1, MAX_TOKENS),
        is_isl_given=args.isl is not None,
        is_osl_given=args.osl is not None,
        dataset=None if args.dataset is None else Path(args.dataset).expanduser(),
        max_length=None if args.max_length is None else _whole("--max-length", args.max_length, 2, 2 * MAX_TOKENS),
        prefix_tokens=(prefix_tokens := _whole("--prefix-tokens", args.prefix_tokens or "0", 0, MAX_TOKENS)),
        prefixes=_whole("--prefixes", args.prefixes or "1", 1, MAX_PREFIXES) if prefix_tokens else 0,
        turns=_whole("--turns", args.turns, 1, MAX_TURNS),
        levels=levels,
        pace="speed" if args.replay is not None else "rate" if args.rate is not None else "concurrency",
        requests=_requests(args),
        duration=None if args.duration is None else _seconds("--duration", args.duration),
        warmup=_whole("--warmup", args.warmup, 0, MAX_REQUESTS),
        timeout=_seconds("--timeout", args.timeout),
        seed=secrets.randbits(32) if args.seed is None else _whole("--seed", args.seed, 0, 2**63 - 1),
        gpus=_gpus(args.gpus),
        slo_ms=slo_ms,
        # As binary floats, 99.9 / 100 is a little over 999 / 1000.
        slo_share=round(_number("--slo-percent", args.slo_percent.strip().removesuffix("%"), 1, 100) / 100, 12),
        find_max=args.find_max,
        output_dir=Path(args.output_dir or DEFAULT_OUTPUT_DIR).expanduser(),
    )


def _check_workload(args: argparse.Namespace) -> None:
    for flag, value in (("--replay", args.replay), ("--max-length", args.max_length)):
        if value is not None and args.dataset is None:
            raise InputError(f"{flag} needs a file; give --dataset")
    if args.prefixes is not None and args.prefix_tokens is None:
        raise InputError("--prefixes needs their length; give --prefix-tokens")
    if args.replay is not None and _whole("--turns", args.turns, 1, MAX_TURNS) > 1:
        raise InputError(
            "a turn waits for the answer before it, and so cannot keep a timetable; drop --turns or --replay"
        )


def _metrics_address(text: str | None, address: Address) -> Address | None:
    """The metrics page. Without a URL it is the server's own, as it is with only a path."""
    if text is None:
        return None
    if not text.strip():
        return replace(address, base=address.base.removesuffix("/v1") + "/metrics")
    server = f"{'https' if address.tls else 'http'}://{address.authority}" * text.strip().startswith("/")
    return parse_address(server + text.strip(), is_metrics_page=True)


def _name(text: str) -> str:
    name = text.strip()
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", name):
        raise InputError(f"--benchmark-name takes 1 to 128 letters, digits, _ and -, not {name[:140]!r}")
    if name.lower() == "plots":
        raise InputError(f"--benchmark-name {name} is reserved for the folder of plots; choose another")
    return name


def _levels(args: argparse.Namespace) -> tuple[float, ...]:
    if args.replay is not None:
        source, text = "--replay", re.sub("[xX×]", "", args.replay)
    elif args.rate is not None:
        source, text = "--rate", args.rate
    elif args.concurrency is not None:
        source, text = "--concurrency", args.concurrency
    elif (text := os.environ.get("CONCURRENCIES", "")).strip():
        source = "CONCURRENCIES"
    else:
        return DEFAULT_CONCURRENCIES
    words = text.replace(",", " ").split()
    if not 1 <= len(words) <= MAX_LEVELS:
        raise InputError(f"{source} takes 1 to {MAX_LEVELS} levels, such as 1,2,4")
    if source in ("--rate", "--replay"):
        # As many digits as a level's folder has in its name.
        return tuple(sorted({float(f"{_number(source, word, MIN_RATE, MAX_RATE):g}") for word in words}))
    return tuple(sorted({_whole(source, word, 1, MAX_IN_FLIGHT) for word in words}))


def _requests(args: argparse.Namespace) -> int | None:
    if args.requests is not None:
        return _whole("--requests", args.requests, 1, MAX_REQUESTS)
    if args.duration is not None or args.replay is not None:
        return None
    return _whole("REQUEST_COUNT", os.environ.get("REQUEST_COUNT", "").strip() or "0", 0, MAX_REQUESTS) or None


def _gpus(text: str | None) -> int:
    if text is not None:
        return _whole("--gpus", text, 1, MAX_GPUS)
    on_each_node = _whole("BENCHFLEET_GPU_COUNT", os.environ.get("BENCHFLEET_GPU_COUNT") or "0", 0, MAX_GPUS)
    return on_each_node * _whole("NNODES", os.environ.get("NNODES") or "1", 1, MAX_GPUS) if on_each_node else 1


def _objectives(texts: list[str]) -> dict[str, float]:
    objectives = {}
    for part in filter(str.strip, ",".join(texts).split(",")):
        name, _, bound = (word.strip().lower() for word in part.replace(":", "=", 1).partition("="))
        if name not in _OBJECTIVES or not bound:
            raise InputError(f"--slo: {part.strip()!r} is not an objective; write ttft=500ms, itl=50ms or latency=10s")
        if _OBJECTIVES[name] in objectives:
            raise InputError(f"--slo: {_OBJECTIVES[name]} is given twice; keep one")
        # A bare number is milliseconds, as it is for vLLM and aiperf.
        objectives[_OBJECTIVES[name]] = round(_seconds("--slo", bound + "ms" * bound[-1].isdigit()) * 1000, 6)
    return objectives


def _api_key(variable: str | None, address: Address) -> str:
    """The key to send. OPENAI_API_KEY is usually OpenAI's own, so by default no other remote host gets it."""
    if variable is None and not (address.is_openai or address.is_loopback):
        return ""
    key = os.environ.get(variable or DEFAULT_KEY_VARIABLE, "").strip()
    # The variable's name is not repeated: it may be the key itself, given by mistake.
    if variable is not None and not key:
        raise InputError("--api-key-env takes the name of an environment variable, and that one is empty or not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key holds a line break or another character that HTTP forbids; set it again")
    return key


def _text(flag: str, text: str | None) -> str | None:
    if text is not None and not (text.strip() and text.strip().isprintable()):
        raise InputError(f"{flag} needs a name, not {text!r}")
    return text and text.strip()


def _whole(source: str, text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,20}", text.strip()) or not least <= int(text) <= most:
        raise InputError(f"{source} takes a whole number from {least} to {most}, not {text[:40]!r}")
    return int(text)


def _number(source: str, text: str, least: float, most: float) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise InputError(f"{source} takes a number from {least} to {most}, not {text[:40]!r}")
    return number


def _seconds(flag: str, text: str) -> float:
    try:
        seconds = parse_duration(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if not seconds:
        raise InputError(f"{flag} must be longer than 0")
    return seconds
