//! A relay that listens, and a client of its API.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use serde_json::Value;

use super::{App, PATIENCE, Process};

pub(crate) const OPERATOR: &str = "the-operators-token";
pub(crate) const READ: &str = "the-readers-token";
pub(crate) const ENQUEUE: &str = "the-producers-token";
pub(crate) const WORKER: &str = "the-workers-token";

/// A `sendoff serve --listen`.
pub(crate) struct Api {
    pub(crate) process: Process,
    /// A host and a port.
    pub(crate) address: String,
}

/// A reply over HTTP.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) text: String,
}

impl App {
    /// Starts a relay that admits [`OPERATOR`], [`READ`], [`ENQUEUE`] and [`WORKER`].
    #[track_caller]
    pub(crate) fn listen(&self) -> Api {
        Api::start(&mut self.listener())
    }

    /// Its command, for [`Api::start`].
    pub(crate) fn listener(&self) -> Command {
        let mut command = self.command(&["serve", "--listen", "0"]);
        command.env("SENDOFF_TOKEN", OPERATOR).env("SENDOFF_READ_TOKEN", READ);
        command.env("SENDOFF_ENQUEUE_TOKEN", ENQUEUE).env("SENDOFF_WORKER_TOKEN", WORKER);
        command
    }
}

impl Api {
    #[track_caller]
    pub(crate) fn start(command: &mut Command) -> Self {
        let process = Process::relay(command);
        Self { address: process.address(), process }
    }

    /// A connection on which `text` has been sent.
    pub(crate) fn open(&self, text: &str) -> TcpStream {
        open(&self.address, text)
    }

    /// Sends a `line` like `GET status`, whose path is under /api/v1. Each of `headers` ends in CRLF.
    pub(crate) fn send(&self, token: &str, line: &str, headers: &str, body: &str) -> Answer {
        Answer::read(self.open(&request(token, line, headers, body)))
    }

    /// As an operator, with no body if it is null.
    pub(crate) fn call(&self, line: &str, body: Value) -> Answer {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.send(OPERATOR, line, "", &body)
    }

    /// What an operator gets.
    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), Value::Null).json(200)
    }

    /// What an operator's post is answered with.
    #[track_caller]
    pub(crate) fn post(&self, path: &str, body: Value) -> Value {
        self.call(&format!("POST {path}"), body).json(200)
    }
}

fn open(address: &str, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

/// What [`Api::send`] sends.
pub(crate) fn request(token: &str, line: &str, headers: &str, body: &str) -> String {
    let (line, length) = (line.replacen(' ', " /api/v1/", 1), body.len());
    let headers = format!("authorization: Bearer {token}\r\n{headers}content-length: {length}");
    format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n{body}")
}

impl Answer {
    /// Asks for a path, with no token.
    pub(crate) fn get(address: &str, path: &str) -> Self {
        Self::read(open(address, &format!("GET {path} HTTP/1.0\r\n\r\n")))
    }

    /// Reads until the connection closes.
    pub(crate) fn read(mut stream: TcpStream) -> Self {
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, text) = reply.split_once("\r\n\r\n").unwrap();
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        Self { status, head: head.into(), text: text.into() }
    }

    /// Asserts its status, and parses it.
    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// Asserts that it is a problem with this status, about this field.
    #[track_caller]
    pub(crate) fn refused(&self, status: u16, field: &str) {
        let problem = self.json(status);
        assert_eq!(problem["field"], field, "{problem}");
        assert!(!problem["error"].as_str().unwrap().contains(" --"), "{problem}");
    }
}
