//! Refreshes the availability table on Auto Scaling events, capacity events and a schedule.

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda_runtime::Error> {
    gpuslice_control::serve(gpuslice_control::availability::handle).await
}
