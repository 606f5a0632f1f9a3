//! Dispatch of tokens to the ranks of their experts, and the weighted sum of the results.
//!
//! ```
//! use weftlink::experts::{Batch, Config, MASKED};
//!
//! let world = weftlink::init()?;
//! let (experts, hidden, top_k) = (4, 3, 2);
//! let mut dispatcher = Config::new(experts, hidden, top_k).build::<f32>(&world)?;
//!
//! let tokens = [1.0, 1.0, 1.0, 2.0, 2.0, 2.0];
//! dispatcher.dispatch_send(Batch::new(&tokens, &[1, 3, 2, MASKED], &[0.5, 0.5, 1.0, 0.0]))?;
//! let mut rows = vec![0.0; dispatcher.incoming_rows()? * hidden];
//! let route = dispatcher.dispatch_receive(&mut rows)?;
//!
//! for (expert, group) in route.groups() {
//!     let group = &mut rows[group.start * hidden..group.end * hidden];
//!     group.iter_mut().for_each(|value| *value *= expert as f32);
//! }
//!
//! let mut output = [0.0; 6];
//! dispatcher.combine(&route, &rows, &mut output)?;
//! assert_eq!(output, [2.0, 2.0, 2.0, 4.0, 4.0, 4.0]);
//! # Ok::<(), weftlink::Error>(())
//! ```

pub use weftlink_experts::{
    Batch, Config, Dispatcher, Float, Input, MASKED, Mode, Origin, Output, Quantisation, Route,
};
