//! The body of a reply, of which only the start is read.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

/// A reply's body is read up to this size. If it is longer, its connection is not reused.
const MAX_READ: usize = 16 * 1024;

pub(super) enum ReplyBody {
    Http1(Incoming),
    Http2(h2::RecvStream),
    /// Only the reply's status line could be understood.
    Unreadable,
    /// It has been read already, and this much of it is left to give.
    Read(Option<Bytes>),
}

impl ReplyBody {
    /// As much of the body's start as arrives within `wait`.
    pub(super) async fn prefix(self, wait: Duration) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.read(wait, |chunk| bytes.extend_from_slice(chunk)).await;
        bytes
    }

    pub(super) fn read(
        self,
        wait: Duration,
        keep: impl FnMut(&[u8]),
    ) -> impl Future<Output = bool> {
        self.read_up_to(MAX_READ, wait, keep)
    }

    /// Passes the body's start to `keep`, and returns whether that was the whole of it.
    pub(super) async fn read_up_to(
        mut self,
        mut room: usize,
        wait: Duration,
        mut keep: impl FnMut(&[u8]),
    ) -> bool {
        if self.is_known_empty() {
            return true;
        }
        let reading = async {
            while let Some(chunk) = self.next_chunk().await {
                let chunk = chunk.ok()?;
                keep(&chunk[..chunk.len().min(room)]);
                room = room.checked_sub(chunk.len())?;
            }
            Some(())
        };
        tokio::time::timeout(wait, reading).await == Ok(Some(()))
    }

    pub(super) fn is_known_empty(&self) -> bool {
        match self {
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(body) => body.is_end_stream(),
            Self::Unreadable => false,
            Self::Read(rest) => rest.is_none(),
        }
    }

    /// An error means that the rest of the body is lost.
    async fn next_chunk(&mut self) -> Option<Result<Bytes, ()>> {
        Some(match self {
            Self::Http1(body) => {
                body.frame().await?.map(|frame| frame.into_data().unwrap_or_default()).map_err(drop)
            }
            Self::Http2(body) => {
                let chunk = body.data().await?.map_err(drop);
                chunk.inspect(|chunk| _ = body.flow_control().release_capacity(chunk.len()))
            }
            Self::Unreadable => Err(()),
            Self::Read(rest) => Ok(rest.take()?),
        })
    }
}
