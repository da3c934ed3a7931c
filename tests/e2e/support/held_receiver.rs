//! A webhook's endpoint that can keep graphtap waiting while the source changes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::{Receiver, Running, Tap};

pub struct HeldReceiver {
    pub inner: Receiver,
    gate: Arc<Mutex<()>>,
    is_called: Arc<AtomicBool>,
}

impl HeldReceiver {
    pub fn new() -> Self {
        let (gate, is_called) = (Arc::new(Mutex::new(())), Arc::new(AtomicBool::new(false)));
        let shared = (gate.clone(), is_called.clone());
        let inner = Receiver::answering(move |_, _| {
            shared.1.store(true, SeqCst);
            drop(shared.0.lock());
            (200, String::new())
        });
        Self {
            inner,
            gate,
            is_called,
        }
    }

    /// Starts graphtap, and does `meanwhile` before its first request is answered.
    pub fn run_and_hold(&self, tap: &Tap, meanwhile: impl FnOnce()) -> Running {
        let _closed = self.gate.lock().unwrap();
        self.is_called.store(false, SeqCst);
        let mut run = tap.run();
        run.until("it posts", || self.is_called.load(SeqCst));
        meanwhile();
        run
    }
}
