"""The network: backbone, feature taps, head, heatmaps, and the folder that holds them."""
