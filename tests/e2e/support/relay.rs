//! A stand-in server, or a relay that changes or delays what a real one sends.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use super::process::free_port;

/// Listens on a port of its own, and gives each connection to `serve` on a thread.
pub fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> u16 {
    let (port, serve) = (free_port(), Arc::new(serve));
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    port
}

/// Joins a client to a loopback port. `reply` sees, and may change or delay, what the server sends.
pub fn forward(mut client: TcpStream, port: u16, mut reply: impl FnMut(&mut [u8])) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)) else {
        return;
    };
    let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
    for socket in [&from, &to] {
        socket.set_nodelay(true).ok();
    }
    thread::spawn(move || {
        std::io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Write).ok();
    });
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = server.read(&mut buffer) {
        reply(&mut buffer[..length]);
        if client.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    client.shutdown(Shutdown::Both).ok();
}
