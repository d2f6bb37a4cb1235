"""knn and chamfer."""
