fn main() -> std::process::ExitCode {
    #[cfg(target_env = "gnu")]
    limit_unused_memory();
    graphtap::cli::main()
}

#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "mallopt has no safe wrapper")]
fn limit_unused_memory() {
    // SAFETY: no other thread exists yet, and all values are in range.
    unsafe {
        // A task moves between threads. With a heap for each thread, every one of them would grow
        // to that task's peak.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Otherwise allocations of up to 32 MiB come from the heap, and large rows leave gaps in it.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
