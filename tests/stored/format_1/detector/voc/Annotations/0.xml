<annotation><size><width>32</width><height>32</height></size><object><name>red</name><bndbox><xmin>15</xmin><ymin>8</ymin><xmax>28</xmax><ymax>18</ymax></bndbox></object></annotation>
