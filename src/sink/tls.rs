//! Tells a TLS set-up that cannot work from a connection that failed.

/// Whether the peer has an untrusted certificate, or does not speak TLS.
pub fn is_refusal(error: &(dyn std::error::Error + 'static)) -> bool {
    use rustls::Error::{InvalidCertificate, InvalidMessage};
    // An I/O error's `source` skips the error that it wraps.
    let wrapped = error
        .downcast_ref::<std::io::Error>()
        .and_then(|error| error.get_ref());
    let cause = wrapped.map(|cause| cause as _).or(error.source());
    matches!(
        error.downcast_ref(),
        Some(InvalidCertificate(_) | InvalidMessage(_))
    ) || cause.is_some_and(is_refusal)
}
