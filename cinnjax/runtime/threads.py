"""`cinnjax_parallel` in LLVM IR: shares a kernel's chunks with threads borrowed from XLA's pool.

A run's first parallel call makes a *crew* with one *seat* per worker number. The caller has seat 0. Waking a
thread takes about as long as a small kernel, so a helper stays in its seat for the next call of the run:

    empty --invite: schedule a helper--> invited --helper--> working --helper--> idle
    idle --invite--> invited --caller, out of chunks--> idle --helper, tired of waiting--> empty

The caller waits only for seats that are working, so a busy pool cannot deadlock it. A helper may start after
the run has ended, so the crew is reference-counted, and a helper touches nothing else unless it is working.

Each seat owns a contiguous range of chunks, which keeps its data in the same cache from call to call. The
owner takes from the front and thieves from the back.
"""

from __future__ import annotations

from cinnjax.runtime import ffi

# Nanoseconds before an idle helper goes back to the pool. More keeps helpers through longer serial stretches;
# fewer leaves more to XLA's own work.
_PATIENCE = 100_000

# Nanoseconds that a waiting thread spins before it offers its core to others, who may keep it for a whole
# time slice. Nobody waits for an idle helper. The caller holds on until its helper is likely to be preempted.
_HELPER_SPINS, _CALLER_SPINS = 2_000, 50_000

# Seats that each working thread invites. A wake-up is a system call, so one thread should not make them all.
_FAN_OUT = 4

_EMPTY, _IDLE, _INVITED, _WORKING, _CLOSED = range(5)

SOURCE = f"""
; The XLA_FFI_Api, XLA's context for this call, the number of seats, the crew once there is one, and the
; nanoseconds of work so far that was worth sharing.
%Pool = type {{ ptr, ptr, i64, ptr, i64 }}
; state and crew; then, on another cache line, chunks left, the first chunk and the end of those not stolen.
%Seat = type {{ i64, ptr, [14 x i64], i64, i64, i64, [13 x i64] }}
; references, pool, task, env, workers, seats.
%Crew = type {{ i64, ptr, ptr, ptr, i64, [11 x i64], [0 x %Seat] }}

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

define void @cinnjax_parallel(ptr %pool, ptr %task, ptr %env, i64 %chunks, i64 %allowed) {{
entry:
  %seats.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %seats = load i64, ptr %seats.at
  %usable = call i64 @llvm.smin.i64(i64 %allowed, i64 %seats)
  %workers = call i64 @llvm.smin.i64(i64 %usable, i64 %chunks)
  %shared = icmp sgt i64 %workers, 1
  br i1 %shared, label %gather, label %alone
gather:
  %crew = call ptr @crew(ptr %pool, i64 %seats)
  %no.memory = icmp eq ptr %crew, null
  br i1 %no.memory, label %alone, label %publish
alone:
  %chunk = phi i64 [0, %entry], [0, %gather], [%chunk.next, %one]
  %more = icmp slt i64 %chunk, %chunks
  br i1 %more, label %one, label %done
one:
  call void %task(ptr %env, i64 %chunk, i64 0)
  %chunk.next = add i64 %chunk, 1
  br label %alone
publish:
  %task.at = getelementptr %Crew, ptr %crew, i64 0, i32 2
  store ptr %task, ptr %task.at
  %env.at = getelementptr %Crew, ptr %crew, i64 0, i32 3
  store ptr %env, ptr %env.at
  %workers.at = getelementptr %Crew, ptr %crew, i64 0, i32 4
  store i64 %workers, ptr %workers.at
  br label %deal
deal:
  %owner = phi i64 [0, %publish], [%owner.next, %deal]
  %first = phi i64 [0, %publish], [%end, %deal]
  %owner.next = add i64 %owner, 1
  %scaled = mul i64 %chunks, %owner.next
  %end = udiv i64 %scaled, %workers
  %count = sub i64 %end, %first
  %left.at = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %owner, i32 3
  store i64 %count, ptr %left.at
  %first.at = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %owner, i32 4
  store i64 %first, ptr %first.at
  %end.at = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %owner, i32 5
  store i64 %end, ptr %end.at
  %dealt = icmp eq i64 %owner.next, %workers
  br i1 %dealt, label %work, label %deal
work:
  call void @work(ptr %crew, i64 0)
  br label %join
join:
  ; In rising order: a seat is invited only by a lower one, and that one has stopped by now.
  %helper = phi i64 [1, %work], [%helper.next, %join]
  %seat = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %helper
  call void @join(ptr %seat)
  %helper.next = add i64 %helper, 1
  %joined = icmp eq i64 %helper.next, %workers
  br i1 %joined, label %done, label %join
done:
  ret void
}}

; How many threads a routine may use. It gets no pool where they are busy.
define i64 @cinnjax_seats(ptr %pool) {{
entry:
  %is.busy = icmp eq ptr %pool, null
  br i1 %is.busy, label %alone, label %shared
alone:
  ret i64 1
shared:
  %seats.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %seats = load i64, ptr %seats.at
  ret i64 %seats
}}

; The pool for one run. It has a seat for each of XLA's threads, up to `allowed`.
define internal %Pool @borrow(ptr %api, ptr %context, i64 %allowed) {{
entry:
  %size.at = alloca i64
  %arguments = alloca [4 x ptr]
  store i64 1, ptr %size.at
  %with.context = insertvalue {{ i64, ptr, ptr, ptr }}
      {{ i64 32, ptr null, ptr null, ptr null }}, ptr %context, 2
  %request = insertvalue {{ i64, ptr, ptr, ptr }} %with.context, ptr %size.at, 3
  store {{ i64, ptr, ptr, ptr }} %request, ptr %arguments
  call i1 @ask(ptr %api, i64 {ffi.NUM_THREADS}, ptr %arguments)
  %size = load i64, ptr %size.at
  %seats = call i64 @llvm.smin.i64(i64 %allowed, i64 %size)
  %with.api = insertvalue %Pool zeroinitializer, ptr %api, 0
  %with.both = insertvalue %Pool %with.api, ptr %context, 1
  %pool = insertvalue %Pool %with.both, i64 %seats, 2
  ret %Pool %pool
}}

; Calls a function of XLA's, and tells whether it succeeded. Those that we call fail if there is no pool.
define internal i1 @ask(ptr %api, i64 %position, ptr %arguments) {{
entry:
  %function.at = getelementptr ptr, ptr %api, i64 %position
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %arguments)
  %succeeded = icmp eq ptr %error, null
  br i1 %succeeded, label %done, label %failed
failed:
  %disposal = insertvalue {{ i64, ptr, ptr }} {{ i64 24, ptr null, ptr null }}, ptr %error, 2
  store {{ i64, ptr, ptr }} %disposal, ptr %arguments
  %destroy.at = getelementptr ptr, ptr %api, i64 {ffi.ERROR_DESTROY}
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %arguments)
  br label %done
done:
  ret i1 %succeeded
}}

define internal ptr @crew(ptr %pool, i64 %seats) {{
entry:
  %crew.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %known = load ptr, ptr %crew.at
  %absent = icmp eq ptr %known, null
  br i1 %absent, label %allocate, label %done
allocate:
  %size = getelementptr %Crew, ptr null, i64 0, i32 6, i64 %seats
  %bytes = ptrtoint ptr %size to i64
  %new = call ptr @calloc(i64 1, i64 %bytes)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %done, label %fill
fill:
  store i64 1, ptr %new
  %pool.at = getelementptr %Crew, ptr %new, i64 0, i32 1
  store ptr %pool, ptr %pool.at
  store ptr %new, ptr %crew.at
  br label %done
done:
  %crew = phi ptr [%known, %entry], [null, %allocate], [%new, %fill]
  ret ptr %crew
}}

; Invites this worker's helpers, then empties every seat's range, beginning with its own.
define internal void @work(ptr %crew, i64 %worker) {{
entry:
  %task.at = getelementptr %Crew, ptr %crew, i64 0, i32 2
  %task = load ptr, ptr %task.at
  %env.at = getelementptr %Crew, ptr %crew, i64 0, i32 3
  %env = load ptr, ptr %env.at
  %workers.at = getelementptr %Crew, ptr %crew, i64 0, i32 4
  %workers = load i64, ptr %workers.at
  %first.at = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %worker, i32 4
  %first = load i64, ptr %first.at
  %base = mul i64 %worker, {_FAN_OUT}
  %guest.first = add i64 %base, 1
  %guest.limit = add i64 %guest.first, {_FAN_OUT}
  %guest.end = call i64 @llvm.smin.i64(i64 %guest.limit, i64 %workers)
  br label %guests
guests:
  %guest = phi i64 [%guest.first, %entry], [%guest.next, %invite]
  %more.guests = icmp slt i64 %guest, %guest.end
  br i1 %more.guests, label %invite, label %own
invite:
  %seat = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %guest
  call void @invite(ptr %crew, ptr %seat)
  %guest.next = add i64 %guest, 1
  br label %guests
own:
  %front = phi i64 [%first, %guests], [%front.next, %run.own]
  %claimed = call i1 @claim(ptr %crew, i64 %worker)
  br i1 %claimed, label %run.own, label %next.victim
run.own:
  call void %task(ptr %env, i64 %front, i64 %worker)
  %front.next = add i64 %front, 1
  br label %own
next.victim:
  %emptied = phi i64 [%worker, %own], [%victim, %steal]
  %after = add i64 %emptied, 1
  %wraps = icmp eq i64 %after, %workers
  %victim = select i1 %wraps, i64 0, i64 %after
  %all.empty = icmp eq i64 %victim, %worker
  br i1 %all.empty, label %done, label %steal
steal:
  %stolen = call i1 @claim(ptr %crew, i64 %victim)
  br i1 %stolen, label %run.stolen, label %next.victim
run.stolen:
  %end.at = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %victim, i32 5
  %end = atomicrmw sub ptr %end.at, i64 1 monotonic
  %back = sub i64 %end, 1
  call void %task(ptr %env, i64 %back, i64 %worker)
  br label %steal
done:
  ret void
}}

; The right to one chunk of a seat's range. There are as many rights as chunks, so the two ends never cross.
define internal i1 @claim(ptr %crew, i64 %owner) alwaysinline {{
entry:
  %left.at = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %owner, i32 3
  %seen = load atomic i64, ptr %left.at monotonic, align 8
  %worth.trying = icmp sgt i64 %seen, 0
  br i1 %worth.trying, label %try, label %none
try:
  %left = atomicrmw sub ptr %left.at, i64 1 monotonic
  %claimed = icmp sgt i64 %left, 0
  ret i1 %claimed
none:
  ret i1 false
}}

define internal void @invite(ptr %crew, ptr %seat) {{
entry:
  %arguments = alloca [5 x ptr]
  %state = atomicrmw xchg ptr %seat, i64 {_INVITED} acq_rel
  %empty = icmp eq i64 %state, {_EMPTY}
  br i1 %empty, label %schedule, label %done
schedule:
  %crew.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store ptr %crew, ptr %crew.at
  atomicrmw add ptr %crew, i64 1 monotonic
  %pool.at = getelementptr %Crew, ptr %crew, i64 0, i32 1
  %pool = load ptr, ptr %pool.at
  %api = load ptr, ptr %pool
  %context.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %context = load ptr, ptr %context.at
  %with.context = insertvalue {{ i64, ptr, ptr, ptr, ptr }}
      {{ i64 40, ptr null, ptr null, ptr @help, ptr null }}, ptr %context, 2
  %request = insertvalue {{ i64, ptr, ptr, ptr, ptr }} %with.context, ptr %seat, 4
  store {{ i64, ptr, ptr, ptr, ptr }} %request, ptr %arguments
  %scheduled = call i1 @ask(ptr %api, i64 {ffi.SCHEDULE}, ptr %arguments)
  br i1 %scheduled, label %done, label %refused
refused:
  ; The seat looks like one whose helper is late, and its chunks are stolen.
  call void @release(ptr %crew)
  br label %done
done:
  ret void
}}

; What a thread of XLA's pool runs.
define internal void @help(ptr %seat) {{
entry:
  %crew.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %crew = load ptr, ptr %crew.at
  %seats = getelementptr %Crew, ptr %crew, i64 0, i32 6
  %from = ptrtoint ptr %seats to i64
  %to = ptrtoint ptr %seat to i64
  %distance = sub i64 %to, %from
  %worker = udiv i64 %distance, ptrtoint (ptr getelementptr (%Seat, ptr null, i64 1) to i64)
  %mode = call i64 @flush_subnormals()
  br label %watch
watch:
  %state = load atomic i64, ptr %seat monotonic, align 8
  switch i64 %state, label %leave [i64 {_INVITED}, label %accept  i64 {_IDLE}, label %idle]
accept:
  %acceptance = cmpxchg ptr %seat, i64 {_INVITED}, i64 {_WORKING} acquire monotonic
  %accepted = extractvalue {{ i64, i1 }} %acceptance, 1
  br i1 %accepted, label %work, label %watch
work:
  call void @work(ptr %crew, i64 %worker)
  store atomic i64 {_IDLE}, ptr %seat release, align 8
  br label %watch
idle:
  %changed = call i1 @outlast(ptr %seat, i64 {_IDLE}, i64 {_HELPER_SPINS}, i64 {_PATIENCE})
  br i1 %changed, label %watch, label %retire
retire:
  %retirement = cmpxchg ptr %seat, i64 {_IDLE}, i64 {_EMPTY} release monotonic
  %retired = extractvalue {{ i64, i1 }} %retirement, 1
  br i1 %retired, label %leave, label %watch
leave:
  call void @set_float_mode(i64 %mode)
  call void @release(ptr %crew)
  ret void
}}

; Withdraws an invitation that was not taken up, or waits for the helper that took it.
define internal void @join(ptr %seat) {{
entry:
  cmpxchg ptr %seat, i64 {_INVITED}, i64 {_IDLE} monotonic monotonic
  call i1 @outlast(ptr %seat, i64 {_WORKING}, i64 {_CALLER_SPINS}, i64 -1)
  ret void
}}

; Whether the seat leaves a state within `limit` nanoseconds. After `spins` of them, others may have the core.
define internal i1 @outlast(ptr %seat, i64 %state, i64 %spins, i64 %limit) alwaysinline {{
entry:
  %first = load atomic i64, ptr %seat acquire, align 8
  %must.wait = icmp eq i64 %first, %state
  br i1 %must.wait, label %begin, label %changed
begin:
  %start = call i64 @now()
  br label %watch
watch:
  call void @pause()
  %seen = load atomic i64, ptr %seat acquire, align 8
  %same = icmp eq i64 %seen, %state
  br i1 %same, label %wait, label %changed
wait:
  %now = call i64 @now()
  %waited = sub i64 %now, %start
  %early = icmp ult i64 %waited, %spins
  br i1 %early, label %watch, label %late
late:
  %tired = icmp ugt i64 %waited, %limit
  br i1 %tired, label %unchanged, label %yield
yield:
  call i32 @sched_yield()
  br label %watch
changed:
  ret i1 true
unchanged:
  ret i1 false
}}

; A pause takes from 1 to 50 ns, by the processor, so it is no measure. Clock 0 is the wall clock on every
; system. If it is set, one wait at most is cut short.
define internal i64 @now() {{
entry:
  %time.at = alloca [2 x i64]
  call i32 @clock_gettime(i32 0, ptr %time.at)
  %time = load [2 x i64], ptr %time.at
  %seconds = extractvalue [2 x i64] %time, 0
  %fraction = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}}

; Sends the helpers back to the pool when the run ends.
define internal void @disband(ptr %pool) {{
entry:
  %seats.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %seats = load i64, ptr %seats.at
  %crew.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %crew = load ptr, ptr %crew.at
  %absent = icmp eq ptr %crew, null
  br i1 %absent, label %done, label %close
close:
  %helper = phi i64 [1, %entry], [%helper.next, %close]
  %seat = getelementptr %Crew, ptr %crew, i64 0, i32 6, i64 %helper
  store atomic i64 {_CLOSED}, ptr %seat monotonic, align 8
  %helper.next = add i64 %helper, 1
  %closed = icmp eq i64 %helper.next, %seats
  br i1 %closed, label %release, label %close
release:
  call void @release(ptr %crew)
  br label %done
done:
  ret void
}}

define internal void @release(ptr %crew) {{
entry:
  %references = atomicrmw sub ptr %crew, i64 1 acq_rel
  %last = icmp eq i64 %references, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %crew)
  br label %done
done:
  ret void
}}
"""

# `flush_subnormals` returns the mode to restore. Every thread calls it, so the bits of a result never depend
# on which thread took a chunk.
X86_PRIMITIVES = """
define internal void @pause() alwaysinline {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @flush_subnormals() alwaysinline {
  %register = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %register)
  %narrow = load i32, ptr %register
  %mode = zext i32 %narrow to i64
  %flushing = or i64 %mode, u0x8040
  call void @set_float_mode(i64 %flushing)
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) alwaysinline {
  %register = alloca i32
  %narrow = trunc i64 %mode to i32
  store i32 %narrow, ptr %register
  call void @llvm.x86.sse.ldmxcsr(ptr %register)
  ret void
}
"""

ARM_PRIMITIVES = """
; Most cores treat `yield` as no instruction at all, while `isb` takes about as long as x86's `pause`.
define internal void @pause() alwaysinline {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

define internal i64 @flush_subnormals() alwaysinline {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %mode, u0x1000000
  call void @set_float_mode(i64 %flushing)
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) alwaysinline {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
"""
