"""`cinnjax_paced` in LLVM IR: runs a loop's chunks on one thread if they have proved too short to share.

The compiler can only guess how long a loop takes whose trips depend on data, and cannot know whether a loop
in a rare branch will find the threads awake. So each call site keeps a record of its own time. Chunks give
the same bits on any thread, and so a race for that record is harmless.
"""

from __future__ import annotations

from cinnjax.policy.cpu.pacing import (
    RETIMING_CALLS,
    SHARED_NANOSECONDS,
    SHORT_NANOSECONDS,
    WAKING_NANOSECONDS,
)

SOURCE = f"""
; A site's record is two words, at first 0: its time alone, and the shared calls until that is taken again.
define void @cinnjax_paced(ptr %pool, ptr %task, ptr %env, i64 %chunks, i64 %allowed, ptr %work.at) {{
entry:
  %calls.at = getelementptr i64, ptr %work.at, i64 1
  %recorded = load atomic i64, ptr %work.at monotonic, align 8
  %is.new = icmp eq i64 %recorded, 0
  %work = select i1 %is.new, i64 {SHORT_NANOSECONDS}, i64 %recorded
  %calls = load atomic i64, ptr %calls.at monotonic, align 8
  %forgone.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %forgone = load i64, ptr %forgone.at
  %is.long = icmp sgt i64 %work, {SHARED_NANOSECONDS}
  %gain = select i1 %is.long, i64 %work, i64 0
  %total = add i64 %forgone, %gain
  store i64 %total, ptr %forgone.at
  %is.awake = icmp sgt i64 %total, {WAKING_NANOSECONDS}
  %pays = and i1 %is.long, %is.awake
  %is.fresh = icmp sge i64 %calls, 0
  %shares = and i1 %pays, %is.fresh
  %workers = select i1 %shares, i64 %allowed, i64 1
  %start = call i64 @now()
  call void @cinnjax_parallel(ptr %pool, ptr %task, ptr %env, i64 %chunks, i64 %workers)
  %stop = call i64 @now()
  %time = sub i64 %stop, %start
  br i1 %shares, label %shared, label %alone
shared:
  %spent = mul i64 %time, %allowed
  %is.short = icmp slt i64 %spent, {SHORT_NANOSECONDS}
  %step = zext i1 %is.short to i64
  %fewer = sub i64 %calls, %step
  store atomic i64 %fewer, ptr %calls.at monotonic, align 8
  ret void
alone:
  ; The record rises only by steps, so that one interrupt does not make a short loop look long.
  %doubled = shl i64 %work, 1
  %highest = add i64 %doubled, 1
  %bounded = call i64 @llvm.smin.i64(i64 %time, i64 %highest)
  %new = call i64 @llvm.smax.i64(i64 %bounded, i64 1)
  store atomic i64 %new, ptr %work.at monotonic, align 8
  store atomic i64 {RETIMING_CALLS}, ptr %calls.at monotonic, align 8
  ret void
}}

; For `profile`: subtracts the time from a total before a kernel, and adds it afterwards.
define void @cinnjax_clock(i64 %total, i64 %sign) {{
  %total.at = inttoptr i64 %total to ptr
  %now = call i64 @now()
  %signed = mul i64 %now, %sign
  atomicrmw add ptr %total.at, i64 %signed monotonic
  ret void
}}
"""
