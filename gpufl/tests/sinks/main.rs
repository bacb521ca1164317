//! The sinks against mock servers with faults, our own collector, and peers that we did not write.
//! Every server is on loopback.

mod buckets;
mod concurrency;
mod faults;
mod flight;
mod peers;
mod profiles;
mod security;
mod servers;
mod support;
