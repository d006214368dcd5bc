mod cluster;
mod dra;
mod plugin;
mod usage;
