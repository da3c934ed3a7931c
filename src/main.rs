fn main() -> std::process::ExitCode {
    #[cfg(target_env = "gnu")]
    return_large_allocations();
    graphtap::cli::main()
}

/// Left to itself, glibc comes to serve allocations of up to 32 MiB from each thread's heap, and
/// large rows then leave about half as much memory again unused.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "mallopt has no safe wrapper")]
fn return_large_allocations() {
    // SAFETY: no other thread exists yet, and both values are in range.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
