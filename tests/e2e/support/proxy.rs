//! A TCP proxy on loopback that misbehaves on request.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use super::free_port;

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    target: u16,
    hold_requests: bool,
    hold_replies: bool,
    refusing: bool,
    delay: Duration,
    closed: bool,
    /// The next request that contains this, in lower case, loses its reply.
    trap: Option<Vec<u8>>,
    dropped_replies: usize,
    /// New connections are refused once a request has contained this.
    last_welcome: Option<Vec<u8>>,
    /// `None` unless they are counted.
    round_trips: Option<usize>,
    links: Vec<Link>,
}

#[derive(Default)]
struct Link {
    /// Empty once cut.
    sockets: Vec<TcpStream>,
    silent: bool,
    loses_reply: bool,
    awaits_reply: bool,
}

impl Link {
    fn cut(&mut self) {
        self.sockets
            .drain(..)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Proxy {
    /// Forwards to a loopback port.
    pub fn to(target: u16) -> Self {
        let proxy = Self {
            port: free_port(),
            shared: Arc::default(),
        };
        proxy.redirect(target);
        let listener = TcpListener::bind(("127.0.0.1", proxy.port)).unwrap();
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.state.lock().unwrap();
                if state.closed {
                    return;
                }
                if state.refusing {
                    continue;
                }
                let Ok(server) = TcpStream::connect(("127.0.0.1", state.target)) else {
                    continue;
                };
                let link = state.links.len();
                for (from, to, requests) in [(&client, &server, true), (&server, &client, false)] {
                    to.set_nodelay(true).ok();
                    let (from, to, shared) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        shared.clone(),
                    );
                    thread::spawn(move || shared.pump(link, from, to, requests));
                }
                state.links.push(Link {
                    sockets: vec![client, server],
                    ..Link::default()
                });
            }
        });
        proxy
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }

    /// New connections go to this port, as when a name moves. The present ones stay.
    pub fn redirect(&self, target: u16) {
        self.change(|state| state.target = target);
    }

    /// Holds every byte in both directions, on new connections too, until `resume`.
    pub fn stall(&self) {
        self.change(|state| (state.hold_requests, state.hold_replies) = (true, true));
    }

    /// Holds only what clients send, such as a slot's feedback.
    pub fn stall_requests(&self) {
        self.change(|state| state.hold_requests = true);
    }

    /// Holds what clients send for this long, as a far server's network would.
    pub fn delay(&self, delay: Duration) {
        self.change(|state| state.delay = delay);
    }

    /// Ends a stall or a refusal.
    pub fn resume(&self) {
        self.change(|state| {
            (state.hold_requests, state.hold_replies, state.refusing) = (false, false, false)
        });
    }

    /// Closes the present connections. What was held is lost.
    pub fn cut(&self) {
        self.change(|state| state.links.iter_mut().for_each(Link::cut));
    }

    /// Closes the present connections, and each new one until `resume`.
    pub fn refuse(&self) {
        self.change(|state| state.refusing = true);
        self.cut();
    }

    /// Once a request has contained the text, closes each new connection until `resume`.
    pub fn refuse_after(&self, text: &str) {
        self.change(|state| state.last_welcome = Some(text.to_ascii_lowercase().into()));
    }

    /// The present connections stay open but never pass another byte. New ones work.
    pub fn go_silent(&self) {
        self.change(|state| state.links.iter_mut().for_each(|link| link.silent = true));
    }

    /// The next request that contains the text, in any case, reaches the server. Its connection
    /// is then closed in place of the reply.
    pub fn drop_reply_to(&self, text: &str) {
        self.change(|state| state.trap = Some(text.to_ascii_lowercase().into()));
    }

    pub fn dropped_replies(&self) -> usize {
        self.shared.state.lock().unwrap().dropped_replies
    }

    /// How many round trips all connections take during `work`. Each first reply is held for a moment,
    /// so that requests which do not wait for it count as one.
    pub fn round_trips(&self, work: impl FnOnce()) -> usize {
        self.change(|state| state.round_trips = Some(0));
        work();
        self.shared
            .state
            .lock()
            .unwrap()
            .round_trips
            .take()
            .unwrap()
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.shared
            .state
            .lock()
            .unwrap()
            .links
            .iter()
            .filter(|link| !link.sockets.is_empty())
            .count()
    }
}

impl Shared {
    fn pump(&self, link: usize, mut from: TcpStream, mut to: TcpStream, requests: bool) {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            let bytes = &buffer[..length];
            let held = |state: &mut State| {
                let stalled = if requests {
                    state.hold_requests
                } else {
                    state.hold_replies
                };
                (stalled || state.links[link].silent) && !state.links[link].sockets.is_empty()
            };
            let mut state = self
                .changed
                .wait_while(self.state.lock().unwrap(), held)
                .unwrap();
            if requests {
                let sprung = |trap: &mut Vec<u8>| {
                    memchr::memmem::find(&bytes.to_ascii_lowercase(), trap).is_some()
                };
                state.links[link].loses_reply |= state.trap.take_if(sprung).is_some();
                state.refusing |= state.last_welcome.take_if(sprung).is_some();
            } else if state.links[link].loses_reply {
                state.dropped_replies += 1;
                break;
            }
            let turns = !requests && state.links[link].awaits_reply;
            state.links[link].awaits_reply |= requests;
            let counted = state
                .round_trips
                .as_mut()
                .filter(|_| turns)
                .map(|count| *count += 1);
            let delay = state.delay * u32::from(requests);
            drop(state);
            thread::sleep(delay);
            if counted.is_some() {
                thread::sleep(Duration::from_millis(20));
                self.state.lock().unwrap().links[link].awaits_reply = false;
            }
            if bytes.is_empty() || to.write_all(bytes).is_err() {
                break;
            }
        }
        self.state.lock().unwrap().links[link].cut();
        self.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| state.closed = true);
        self.cut();
        // Wakes the listener, which then sees that it is closed.
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}
