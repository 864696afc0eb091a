<annotation><size><width>32</width><height>32</height></size><object><name>blue</name><bndbox><xmin>7</xmin><ymin>11</ymin><xmax>18</xmax><ymax>25</ymax></bndbox></object></annotation>
