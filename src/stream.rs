//! Byte streams between processes that share no job.
//!
//! A [`Stream`] is used as a `TcpStream` is, and runs on the fastest backend that both ends have.
//!
//! ```
//! use std::io::{Read, Write};
//!
//! let builder = weftlink::Builder::new().secret("sixteen characters or more");
//! let listener = builder.clone().stream_listener("127.0.0.1:0")?;
//! let mut client = builder.stream_to(&listener.address().to_string())?;
//! client.write_all(b"hello")?;
//! client.finish()?;
//!
//! let (mut server, _) = listener.accept()?;
//! let mut text = String::new();
//! server.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use weftlink_services::resolve;
use weftlink_services::stream::buffer_setting;
pub use weftlink_services::stream::{Listener, Stream};

use crate::{Builder, Result};

impl Builder {
    /// Listens for [streams](crate::stream) at `host:port`. Port 0 is any, and the host `0.0.0.0`
    /// every interface. Callers need its secret: `WEFTLINK_SECRET`, or else the user's key file.
    ///
    /// # Errors
    /// A malformed address or setting, a port that is taken, a key file that cannot be used, or a
    /// backend that is unknown or unavailable.
    pub fn stream_listener(self, address: &str) -> Result<Listener> {
        let (socket, window) = (resolve(address)?[0], buffer_setting(self.settings())?);
        let (endpoint, _, timeout) = self.open_endpoint_at(socket.ip())?;
        Listener::start(endpoint, socket, window, timeout)
    }

    /// Connects a [stream](crate::stream) to the listener at `host:port`.
    ///
    /// # Errors
    /// [`NoConnection`](crate::Error::NoConnection) if nothing listens there or it has another
    /// secret, [`Timeout`](crate::Error::Timeout), or as for
    /// [`stream_listener`](Self::stream_listener).
    pub fn stream_to(self, listener: &str) -> Result<Stream> {
        let window = buffer_setting(self.settings())?;
        Stream::connect(
            self.endpoint_towards(listener)?,
            listener,
            window,
            self.start_up_timeout()?,
        )
    }
}
