//! ttRPC over NRI's multiplexer, which carries a connection in each direction on one socket.
//!
//! A multiplexer's frame is a connection's id, a length and some bytes of that connection. A ttRPC
//! message is a length, a stream's id, a type, flags and a protobuf. Numbers are big-endian.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use prost::Message;

use super::api::{Request, Response};

/// The connection on which the runtime calls the plugin, and the one for the other way.
const TO_PLUGIN: u32 = 1;
const TO_RUNTIME: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const HEADER_BYTES: usize = 10;
const MAX_MESSAGE_BYTES: usize = HEADER_BYTES + (4 << 20);

pub struct Connection {
    socket: UnixStream,
    /// What has come on each connection, and is not yet a whole message.
    pending: [Vec<u8>; 2],
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        let pending = Default::default();
        Self { socket, pending }
    }

    /// Makes the plugin's one call. [`Self::next_request`] fails if the runtime refuses it.
    pub fn call(&mut self, request: &Request) -> Result<()> {
        self.send(TO_RUNTIME, 1, REQUEST, request)
    }

    /// Answers with success. An error would keep a container from being created, so there is no way to send one.
    pub fn respond(&mut self, stream: u32, payload: Vec<u8>) -> Result<()> {
        let status = Default::default();
        self.send(TO_PLUGIN, stream, RESPONSE, &Response { status, payload })
    }

    /// Waits for the runtime's next call, and gives it with the id of its stream.
    pub fn next_request(&mut self) -> Result<(u32, Request)> {
        loop {
            let [requests, responses] = &mut self.pending;
            if let Some((_, body)) = take_message(responses)? {
                let status = Response::decode(&*body)?.status;
                ensure!(
                    status.code == 0,
                    "it refused the plugin: {}",
                    status.message
                );
            }
            if let Some((stream, body)) = take_message(requests)? {
                return Ok((stream, Request::decode(&*body)?));
            }
            self.read_frame()?;
        }
    }

    fn read_frame(&mut self) -> Result<()> {
        let mut header = [0; 8];
        let closed = |_| anyhow::anyhow!("it closed the connection");
        self.socket.read_exact(&mut header).map_err(closed)?;
        let (connection, length) = (number(&header, 0), number(&header, 4) as usize);
        ensure!(
            matches!(connection, TO_PLUGIN | TO_RUNTIME) && length <= MAX_MESSAGE_BYTES,
            "it does not speak NRI"
        );
        let pending = &mut self.pending[connection as usize - 1];
        let start = pending.len();
        pending.resize(start + length, 0);
        (self.socket.read_exact(&mut pending[start..])).map_err(closed)
    }

    fn send(&mut self, connection: u32, stream: u32, kind: u8, body: &impl Message) -> Result<()> {
        let length = body.encoded_len() as u32;
        let numbers = [connection, HEADER_BYTES as u32 + length, length, stream];
        let mut frame = numbers.map(u32::to_be_bytes).concat();
        frame.extend([kind, 0]);
        body.encode(&mut frame)?;
        Ok(self.socket.write_all(&frame)?)
    }
}

fn number(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|index| bytes[at + index]))
}

/// The stream and the body of the first message, if all of it has come.
fn take_message(pending: &mut Vec<u8>) -> Result<Option<(u32, Vec<u8>)>> {
    if pending.len() < HEADER_BYTES {
        return Ok(None);
    }
    let (end, stream) = (
        HEADER_BYTES + number(pending, 0) as usize,
        number(pending, 4),
    );
    ensure!(end <= MAX_MESSAGE_BYTES, "it does not speak NRI");
    let is_whole = pending.len() >= end;
    Ok(is_whole.then(|| (stream, pending.drain(..end).skip(HEADER_BYTES).collect())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_after(bytes: &[u8]) -> Result<(u32, Request)> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).unwrap();
        drop(theirs);
        Connection::new(ours).next_request()
    }

    #[test]
    fn a_message_may_come_in_several_frames() {
        let message = b"\0\0\0\x04\0\0\0\x07\x01\0\x12\x02Hi";
        let frames = message.map(|byte| [0, 0, 0, 1, 0, 0, 0, 1, byte]);
        let (stream, request) = read_after(frames.as_flattened()).unwrap();
        assert_eq!((stream, &*request.method), (7, "Hi"));
    }

    #[test]
    fn another_protocol_ends_the_connection() {
        let error = read_after(b"HTTP/1.1 400 Bad Request\r\n").unwrap_err();
        assert_eq!(error.to_string(), "it does not speak NRI");
    }
}
