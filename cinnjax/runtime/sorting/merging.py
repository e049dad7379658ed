"""One long row on several threads: each sorts a piece, and then all share each round of merges."""

from __future__ import annotations

from cinnjax.policy.sorting import LEAST_PIECE

# A merge is cut into tasks of so many results. Each step waits for the last one's loads, so a task runs
# several streams at once.
_SEGMENT, _STREAMS = 4096, 4

_COMMON = """
; The library's sort, the source, the target, their length, and the length of a sorted run.
%Job = type { ptr, ptr, ptr, i64, i64 }

declare void @cinnjax_parallel(ptr, ptr, ptr, i64, i64)
declare i64 @cinnjax_seats(ptr)

define internal i64 @divide_up(i64 %x, i64 %divisor) alwaysinline {
  %sum = add i64 %x, %divisor
  %last = sub i64 %sum, 1
  %quotient = udiv i64 %last, %divisor
  ret i64 %quotient
}
"""

_UNPACK = "  %job = load %Job, ptr %job.at\n" + "\n".join(
    f"  %{name} = extractvalue %Job %job, {n}" for n, name in enumerate("sort from to length run".split())
)


def source() -> str:
    return _COMMON + "".join(_sort(word) + _merge(word) for word in ("i32", "i64"))


def _sort(word: str) -> str:
    return f"""
define void @cinnjax_sort_{word}(ptr %pool, ptr %sort, ptr %data, ptr %spare, i64 %length) {{
entry:
  %job = alloca %Job
  %seats = call i64 @cinnjax_seats(ptr %pool)
  %most = udiv i64 %length, {LEAST_PIECE}
  %workers = call i64 @llvm.smin.i64(i64 %seats, i64 %most)
  %is.shared = icmp sgt i64 %workers, 1
  br i1 %is.shared, label %pieces, label %alone
alone:
  call void %sort(ptr %data, i64 %length, ptr null)
  ret void
pieces:
  %segments = call i64 @divide_up(i64 %length, i64 {_SEGMENT})
  %each = call i64 @divide_up(i64 %segments, i64 %workers)
  %piece = mul i64 %each, {_SEGMENT}
  %count = call i64 @divide_up(i64 %length, i64 %piece)
  ; Each round of merges changes arrays, and the last must end in `data`.
  %last = sub i64 %count, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 false)
  %is.odd = trunc i64 %zeros to i1
  %first = select i1 %is.odd, ptr %spare, ptr %data
  %second = select i1 %is.odd, ptr %data, ptr %spare
  call void @describe_{word}(ptr %job, ptr %sort, ptr %data, ptr %first, i64 %length, i64 %piece)
  call void @cinnjax_parallel(ptr %pool, ptr @piece_{word}, ptr %job, i64 %count, i64 %workers)
  br label %round
round:
  %run = phi i64 [%piece, %pieces], [%run.next, %round]
  %from = phi ptr [%first, %pieces], [%to, %round]
  %to = phi ptr [%second, %pieces], [%from, %round]
  call void @describe_{word}(ptr %job, ptr %sort, ptr %from, ptr %to, i64 %length, i64 %run)
  call void @cinnjax_parallel(ptr %pool, ptr @merge_{word}, ptr %job, i64 %segments, i64 %workers)
  %run.next = shl i64 %run, 1
  %more = icmp slt i64 %run.next, %length
  br i1 %more, label %round, label %done
done:
  ret void
}}

define internal void @describe_{word}(ptr %at, ptr %sort, ptr %from, ptr %to, i64 %length, i64 %run) {{
  %one = insertvalue %Job poison, ptr %sort, 0
  %two = insertvalue %Job %one, ptr %from, 1
  %three = insertvalue %Job %two, ptr %to, 2
  %four = insertvalue %Job %three, i64 %length, 3
  %job = insertvalue %Job %four, i64 %run, 4
  store %Job %job, ptr %at
  ret void
}}

define internal void @piece_{word}(ptr %job.at, i64 %chunk, i64 %worker) {{
{_UNPACK}
  %start = mul i64 %chunk, %run
  %rest = sub i64 %length, %start
  %count = call i64 @llvm.smin.i64(i64 %rest, i64 %run)
  %source = getelementptr {word}, ptr %from, i64 %start
  %target = getelementptr {word}, ptr %to, i64 %start
  %bytes = mul i64 %count, {int(word[1:]) // 8}
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  call void %sort(ptr %target, i64 %count, ptr null)
  ret void
}}
"""


def _merge(word: str) -> str:
    """Each stream finds by bisection where it starts in the two runs. The last may overlap the one before."""

    def each(lines: str) -> str:
        return "\n".join(lines.strip("\n").replace("#", str(n)) for n in range(_STREAMS))

    starts = f"""
  %even.# = mul i64 %steps, #
  %wished.# = add i64 %first, %even.#
  %rank.# = call i64 @llvm.smin.i64(i64 %wished.#, i64 %latest)
  %taken.# = call i64 @split_{word}(ptr %a, i64 %a.count, ptr %b, i64 %b.count, i64 %rank.#)
  %others.# = sub i64 %rank.#, %taken.#
  %a.start.# = getelementptr {word}, ptr %a, i64 %taken.#
  %b.start.# = getelementptr {word}, ptr %b, i64 %others.#
  %out.# = getelementptr {word}, ptr %out, i64 %rank.#
"""
    carried = """
  %a.# = phi ptr [%a.start.#, %entry], [%a.next.#, %step]
  %b.# = phi ptr [%b.start.#, %entry], [%b.next.#, %step]
"""
    # Past the end of the first run lies the second. Past the end of that, the first is read instead.
    step = f"""
  %a.has.# = icmp ult ptr %a.#, %b
  %b.has.# = icmp ult ptr %b.#, %end
  %b.safe.# = select i1 %b.has.#, ptr %b.#, ptr %a.#, !unpredictable !{{}}
  %x.# = load {word}, ptr %a.#
  %y.# = load {word}, ptr %b.safe.#
  %before.# = icmp sle {word} %x.#, %y.#
  %takes.a.# = and i1 %a.has.#, %before.#
  %value.# = select i1 %takes.a.#, {word} %x.#, {word} %y.#, !unpredictable !{{}}
  %place.# = getelementptr {word}, ptr %out.#, i64 %t
  store {word} %value.#, ptr %place.#
  %a.step.# = zext i1 %takes.a.# to i64
  %b.step.# = xor i64 %a.step.#, 1
  %a.next.# = getelementptr {word}, ptr %a.#, i64 %a.step.#
  %b.next.# = getelementptr {word}, ptr %b.#, i64 %b.step.#
"""
    return f"""
define internal void @merge_{word}(ptr %job.at, i64 %chunk, i64 %worker) {{
entry:
{_UNPACK}
  %position = mul i64 %chunk, {_SEGMENT}
  %pair = shl i64 %run, 1
  %first = urem i64 %position, %pair
  %base = sub i64 %position, %first
  %rest = sub i64 %length, %base
  %both = call i64 @llvm.smin.i64(i64 %rest, i64 %pair)
  %a.count = call i64 @llvm.smin.i64(i64 %both, i64 %run)
  %b.count = sub i64 %both, %a.count
  %a = getelementptr {word}, ptr %from, i64 %base
  %b = getelementptr {word}, ptr %a, i64 %a.count
  %end = getelementptr {word}, ptr %a, i64 %both
  %out = getelementptr {word}, ptr %to, i64 %base
  %left = sub i64 %both, %first
  %count = call i64 @llvm.smin.i64(i64 %left, i64 {_SEGMENT})
  %steps = call i64 @divide_up(i64 %count, i64 {_STREAMS})
  %stop = add i64 %first, %count
  %latest = sub i64 %stop, %steps
{each(starts)}
  br label %step
step:
  %t = phi i64 [0, %entry], [%t.next, %step]
{each(carried)}
{each(step)}
  %t.next = add i64 %t, 1
  %more = icmp slt i64 %t.next, %steps
  br i1 %more, label %step, label %done
done:
  ret void
}}

; How many of the first `rank` results come from `a`.
define internal i64 @split_{word}(ptr %a, i64 %a.count, ptr %b, i64 %b.count, i64 %rank) {{
entry:
  %beyond = sub i64 %rank, %b.count
  %least = call i64 @llvm.smax.i64(i64 %beyond, i64 0)
  %most = call i64 @llvm.smin.i64(i64 %rank, i64 %a.count)
  br label %test
test:
  %low = phi i64 [%least, %entry], [%low.next, %halve]
  %high = phi i64 [%most, %entry], [%high.next, %halve]
  %is.open = icmp slt i64 %low, %high
  br i1 %is.open, label %halve, label %done
halve:
  %sum = add i64 %low, %high
  %middle = lshr i64 %sum, 1
  %after = add i64 %middle, 1
  %other = sub i64 %rank, %after
  %x.at = getelementptr {word}, ptr %a, i64 %middle
  %y.at = getelementptr {word}, ptr %b, i64 %other
  %x = load {word}, ptr %x.at
  %y = load {word}, ptr %y.at
  %is.taken = icmp sle {word} %x, %y
  %low.next = select i1 %is.taken, i64 %after, i64 %low
  %high.next = select i1 %is.taken, i64 %high, i64 %middle
  br label %test
done:
  ret i64 %low
}}
"""
